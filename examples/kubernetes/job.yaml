# Eight shards of a bundle, each on one GPU. Afterwards: rockrun merge --group nightly-1 --publish
# The image needs only rockrun: the bundle brings the tests and their libraries.
apiVersion: batch/v1
kind: Job
metadata:
  name: nightly-1
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 2
  podFailurePolicy:
    rules:
      # Failed tests (1) and bad input (2) would come out the same again. Anything else is retried.
      - action: FailIndex
        onExitCodes: { operator: In, values: [1, 2, 4] }
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: tests
          image: builds.example/rockrun:0.3.0
          command: [sh, -c, 'exec rockrun "$BUNDLE" --shard "$((JOB_COMPLETION_INDEX + 1))/8" --group "$GROUP" --publish']
          env:
            # Give a hash here if the tag can move while the job runs.
            - { name: BUNDLE, value: nightly }
            - { name: ROCKRUN_REGISTRY, value: "https://builds.example" }
            - name: GROUP
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/job-name']" } }
            - name: ROCKRUN_TOKEN
              valueFrom: { secretKeyRef: { name: rockrun, key: token } }
          resources:
            limits:
              amd.com/gpu: 1 # or nvidia.com/gpu, or gpu.intel.com/i915

//! The commit that a bundle came from.

use crate::support::{World, script_suite};

fn commit(world: &World, script: &str) -> String {
    world.write("dist/check", script);
    let line = "git add dist; git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m change";
    world
        .shell(&format!("{line}; git rev-parse HEAD"))
        .trim()
        .into()
}

#[test]
fn a_commit_travels_beside_its_bundle_and_ends_a_diff_and_a_bisection() {
    let mut world = World::new();
    world.shell(
        "git init -q -b develop; git remote add origin https://ci:hunter2@example.com/gpu/fft.git",
    );
    world.set("ROCKRUN_TOKEN", "token");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    world.set("ROCKRUN_REGISTRY", address);
    let mut nights = Vec::new();
    for script in ["true", "true", "false"] {
        let commit = commit(&world, script);
        let bundle = world.pack(&script_suite("check", "sh $ROCKRUN_ROOT/check"));
        world.rockrun("push t").expect(0);
        nights.push((commit, bundle));
    }
    let [(_, first), (good, second), (bad, third)] = &nights[..] else {
        unreachable!()
    };
    assert_eq!(first, second);
    world.shell("! grep -r hunter2 registry store");

    world.switch_store("host");
    let passed = world.results(second).expect(0);
    assert_eq!(passed.json["source"]["commit"], **good);
    assert_eq!(passed.json["source"]["branch"], "develop");
    assert_eq!(
        passed.json["source"]["repository"],
        "https://example.com/gpu/fft.git"
    );
    let reports = "--junit out.xml --html out.html --step-summary out.md";
    let failed = world.results(&format!("t {reports}")).expect(1);
    for report in ["out.xml", "out.html", "out.md"] {
        assert!(world.read(report).contains(bad), "{report}");
    }
    world
        .rockrun("show t")
        .expect(0)
        .says(&format!("commit: {bad}"));

    let range = |good: &str| {
        let page = format!("https://example.com/gpu/fft/compare/{good}...{bad}");
        format!("commits: {}..{} {page}\n", &good[..12], &bad[..12])
    };
    for pair in [
        format!("{second} {third}"),
        format!("{} {}", passed.run(), failed.run()),
    ] {
        let diff = world.rockrun(&format!("diff {pair}")).expect(0).out;
        assert!(diff.ends_with(&range(good)), "{diff}");
    }
    world.switch_store("bisecting");
    let bisection = world.rockrun("bisect t").expect(0).out;
    assert!(bisection.ends_with(&range(good)), "{bisection}");
    let replay = bisection
        .lines()
        .find_map(|line| line.strip_prefix("rockrun replay "));
    world
        .rockrun(&format!("report {} --json run.json", replay.unwrap()))
        .expect(0);
    assert!(world.read("run.json").contains(&nights[2].0));
}

#[test]
fn each_ci_system_is_read_and_options_go_before_it() {
    let github = "GITHUB_SERVER_URL=https://example.com GITHUB_REPOSITORY=gpu/fft GITHUB_SHA=abc \
        GITHUB_REF_NAME=main GITHUB_RUN_ID=7";
    let gitlab = "CI_COMMIT_SHA=abc CI_COMMIT_REF_NAME=main CI_PROJECT_URL=https://example.com/gpu/fft \
        CI_JOB_URL=https://example.com/gpu/fft/-/jobs/7";
    let jenkins = "GIT_COMMIT=abc GIT_BRANCH=origin/main GIT_URL=https://key@example.com/gpu/fft \
        BUILD_URL=https://ci:key@example.com/job/7/";
    let jobs = [
        (github, "gpu/fft/actions/runs/7"),
        (gitlab, "gpu/fft/-/jobs/7"),
        (jenkins, "job/7/"),
    ];
    for (variables, job) in jobs {
        let mut world = World::new();
        for (name, value) in variables.split(' ').filter_map(|pair| pair.split_once('=')) {
            world.set(name, value);
        }
        world.pack(&script_suite("check", "true"));
        let rest =
            format!("repository: https://example.com/gpu/fft\njob: https://example.com/{job}\n");
        world
            .rockrun("show t")
            .says(&format!("commit: abc\nbranch: main\n{rest}"));
        world
            .rockrun("pack --tag t --commit def --branch ''")
            .expect(0);
        world.write(
            "rules.toml",
            "[[rule]]\ntests = ['x']\naction = 'skip'\nreason = 'r'",
        );
        world
            .rockrun("pack --from t --rules rules.toml --tag t")
            .expect(0);
        world
            .rockrun("show t")
            .says(&format!("commit: def\n{rest}"));
        world
            .rockrun("pack --branch 'two\nlines'")
            .expect(2)
            .says("the branch must be one line");
    }
}

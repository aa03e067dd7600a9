//! `test_categories.yaml`, in each dialect.

use std::path::Path;

use crate::support::{REPOSITORY, World, fixtures, gtest_suite};

fn names(world: &World, options: &str) -> String {
    world
        .rockrun(&format!("list t {options}"))
        .out
        .lines()
        .map(|line| line.split_once('\t').unwrap().1)
        .collect::<Vec<_>>()
        .join("; ")
}

const CATEGORIES: &str = "categories = 'test_categories.yaml'\n";
const CATCH2: &str = "[[suite]]\nname = 'c'\nkind = 'catch2'\ncommand = ['bin/catch']\n";
const PYTEST: &str =
    "[[suite]]\nname = 'p'\nkind = 'pytest'\ncommand = ['python3', '-m', 'pytest']\n";
const CTEST: &str = "[[suite]]\nkind = 'ctest'\n";

#[test]
fn gtest_categories() {
    let world = World::new();
    let yaml = r#"
shared: &shared ["*3D"]
test_categories:
  quick: {test_patterns: ["Smoke.*"], exclude: ["*.gone"], exclude: ["*.old"], exclude_windows: ["*"], labels: [quick], test_files: [a.cpp]}
  standard:
    test_patterns: ["*"]
    exclude:
    exclude_linux: ["Win.*"]
    labels: [standard, full]
  extra: {test_patterns: ["Extra.*"], extra_args: "Extra.pass", labels: [full]}
exclude_gpu:
  exclude_gpu_gfx11X: {test_patterns: [*shared, "*.old"], labels: [standard, ex_gpu_gfx11X]}
  exclude_gpu_gfx1151: {test_patterns: ["*"], labels: [quick, ex_gpu_gfx1151]}
  exclude_gpu_gfx942_windows: {test_patterns: ["*"], labels: [quick, ex_gpu_gfx942]}
"#;
    for line_end in ["\r", "\r\n", "\n"] {
        world.write("test_categories.yaml", yaml.replace('\n', line_end));
        world.pack_gtest("Smoke.gone Smoke.old Conv.3D Win.x", CATEGORIES);
        assert_eq!(names(&world, "--tier quick --arch gfx942"), "Smoke.gone");
    }
    assert_eq!(
        names(&world, "--tier full"),
        "Extra.pass; Smoke.gone; Smoke.old; Conv.3D"
    );
    assert_eq!(
        names(&world, "--tier standard --arch gfx1100"),
        "Smoke.gone"
    );
    assert_eq!(
        names(&world, "--tier standard --arch gfx1151"),
        "Smoke.gone"
    );
    world
        .rockrun("t --tier quick --arch gfx1151")
        .expect(0)
        .says("its entry is DISABLED");

    for (from, to, message) in [
        (
            "test_files",
            "enable_dapper",
            "test_categories.quick.enable_dapper: this key is not understood",
        ),
        ("exclude_gpu:", "exclude_cpu:", "exclude_cpu"),
        (
            "{test_patterns: [\"Extra.*\"], ",
            "{",
            "needs `test_patterns`",
        ),
        ("labels: [full]}", "labels: [full}", "line 10"),
    ] {
        world.write("test_categories.yaml", yaml.replace(from, to));
        world.rockrun("pack").expect(2).says(message);
    }
}

#[test]
fn ctest_catch2_and_pytest_categories() {
    let world = World::new();
    world.write(
        "dist/CTestTestfile.cmake",
        ["a", "a smoke", "b", "slow"]
            .map(|name| format!("add_test(\"{name}\" true)\n"))
            .concat(),
    );
    world.write(
        "test_categories.yaml",
        "quick: [a]\nstandard:\n  test_patterns: ['(?!.* smoke$).*']\n  exclude: [b]\n  exclude_tests: [slow]\n",
    );
    world.pack(&format!("{CTEST}{CATEGORIES}"));
    assert_eq!(
        ["quick", "standard", "full"].map(|tier| names(&world, &format!("--tier {tier}"))),
        ["a", "a", "a; b"]
    );

    world.install(&fixtures::system_catch2(), "dist/bin/catch");
    world.write(
        "test_categories.yaml",
        "test_categories:\n  quick: {test_tags: ['[fast]', '[slow]'], exclude_tags: ['[odd]'], labels: [quick]}",
    );
    world.pack(&format!("{CATCH2}{CATEGORIES}"));
    assert_eq!(names(&world, "--tier quick"), "plain; fails; last");

    world.write("dist/unit/test_u.py", "import pytest\n@pytest.mark.gpu\ndef test_a(): pass\n@pytest.mark.gfx942\ndef test_b(): pass\n@getattr(pytest.mark, 'skip-gfx942')\n@pytest.mark.gpu\ndef test_c(): pass");
    world.write("test_categories.yaml", "test_categories:\n  quick: {test_paths: [unit], pytest_markers: [gpu], labels: [full]}\n  full:\n    runs: [{name: arch, pytest_markers: ['{AMDGPU_TARGETS}']}]");
    world.pack(&format!("{PYTEST}{CATEGORIES}"));
    assert_eq!(
        ["quick", "full"].map(|tier| names(&world, &format!("--tier {tier} --arch gfx942"))),
        ["unit/test_u.py::test_a", "unit/test_u.py::test_b"]
    );
}

#[test]
#[ignore = "reads real files from ../shared"]
fn rocms_own_files_load_and_select() {
    let world = World::new();
    world.install(fixtures::gtest(), "dist/bin/standin");
    world.install(&fixtures::system_catch2(), "dist/bin/catch");
    let tests = [
        "test_hiprand_kernel",
        "gemm smoke",
        "gemm regression",
        "gemm",
        "rocprof-sys-unit-tests",
        "rocprofiler-systems-missing-config",
    ];
    world.write(
        "dist/CTestTestfile.cmake",
        tests
            .map(|name| format!("add_test(\"{name}\" true)\n"))
            .concat(),
    );
    world.write(
        "dist/Tensile/Tests/unit/test_u.py",
        "import pytest\n@pytest.mark.gpu\ndef test_a(): pass\ndef test_b(): pass",
    );
    world.write(
        "dist/conftest.py",
        "def pytest_addoption(parser): parser.addoption('--snapshot-warn-unused', action='store_true')",
    );
    let gtest = gtest_suite(
        "g",
        "Full/GPU_Fusion.pass Full/GPU_FusionSerialRun3D.pass Smoke/X.pass ScanHistogram.pass multi_gpu.pass",
    );
    let table = [
        (
            "miopen",
            gtest.as_str(),
            "--tier standard --arch gfx942",
            "Full/GPU_Fusion.pass; Full/GPU_FusionSerialRun3D.pass",
        ),
        (
            "miopen",
            &gtest,
            "--tier standard --arch gfx1151",
            "Full/GPU_Fusion.pass",
        ),
        (
            "miopen_provider_integration",
            &gtest,
            "--tier quick --arch gfx1100",
            "Smoke/X.pass",
        ),
        ("rocprim", &gtest, "--tier quick", "ScanHistogram.pass"),
        ("rocblas", &gtest, "--tier quick", ""),
        (
            "rocfft",
            &gtest,
            "--tier multigpu_full -k multi",
            "multi_gpu.pass",
        ),
        ("hiprand", CTEST, "--tier ffm-quick", "test_hiprand_kernel"),
        ("rocwmma", CTEST, "--tier standard -R gemm", "gemm"),
        (
            "rocprofiler_systems",
            CTEST,
            "--tier quick",
            "rocprof-sys-unit-tests",
        ),
        (
            "rocroller_catch2",
            CATCH2,
            "--tier full -k fast",
            "plain; a, b [c] \\ \"d\" ~e <f> & é; last",
        ),
        (
            "tensilelite_pytest",
            PYTEST,
            "--tier quick",
            "Tensile/Tests/unit/test_u.py::test_a",
        ),
    ];
    for (file, suite, options, expected) in table {
        world.install(
            &Path::new(REPOSITORY).join(format!("../shared/data/categories/{file}.yaml")),
            "test_categories.yaml",
        );
        world.pack(&format!("{suite}{CATEGORIES}"));
        assert_eq!(names(&world, options), expected, "{file}");
    }
}

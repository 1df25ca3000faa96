"""Which tests run when. A pattern matches the start of a test's ID, and `*` stands for any text."""

# These run only with `--all`. Each is a further variant of something that the default run tests.
SLOW = [
    "notebooks/finetune_",
    "tests/display/test_jupyterlab.py::test_the_first_cell_is_folded",
    *(
        f"tests/kaggle/test_sessions.py::test_{name}"
        for name in (
            "three_sessions*[keras]",
            "three_sessions*[folds]",
            "a_killed_client",
            "the_hardware_check",
        )
    ),
    "tests/keras/test_backends.py::test_a_killed_run_ends_bit_for_bit_as_a_whole_one[tensorflow]",
    *(
        f"tests/keras/test_backends.py::test_case[tensorflow-{cases}"
        for cases in ("arrays", "augmentation", "profile", "routes", "start.*doctor", "tensorflow.replicas")
    ),
    "tests/lifecycle/test_matrix.py::*refuses *, unfinished]",
    "tests/lifecycle/test_matrix.py::*starts anew for *, unfinished]",
    "tests/lifecycle/test_matrix.py::*ignores *, path]",
    "tests/notebook/test_own_images.py::*_keras_tpu]",
    "tests/pytorch/batching/test_processes.py::test_streams_that_differ_between_processes",
    "tests/pytorch/pretrained/test_real_models.py",
    "tests/pytorch/xla/test_replay.py::test_replay[1-",
    "tests/pytorch/pretrained/test_transformers_trainer.py::test_on_the_second_device",
    *(f"tests/second_device/test_cases.py::test_routes[{device}-" for device in ("tpu", "two gpus")),
    *(f"tests/second_device/test_cases.py::test_habits[{device}-" for device in ("gpu", "two gpus")),
    "tests/second_device/test_cases.py::test_the_doctor_trains[gpu",
    *(
        f"tests/second_device/test_lifecycle.py::test_rule[{rules}"
        for rules in ("tpu-", "gpu-*-refuses", "gpu-*-starts anew", "gpu-*-ignores", "gpu-*, path]")
    ),
    "tests/second_device/test_notebooks.py::test_notebook[tpu-",
    *(
        f"tests/second_device/test_notebooks.py::test_notebook[gpu-{name}"
        for name in ("cnn", "finetune", "gpu_to_tpu", "kaggle", "runtime", "trainer")
    ),
    "tests/test_package.py::test_a_git_url_is_installed",
]

# `--quick` runs only these files. They start few processes, and train only tiny models.
QUICK = [
    *(f"tests/data/{name}" for name in ("images/", "tables/", "test_load.py")),
    *(f"tests/display/test_{name}.py" for name in ("pictures", "settings")),
    *(f"tests/keras/test_{name}.py" for name in ("private", "start")),
    "tests/keras/tensorflow/test_probe.py",
    *(f"tests/notebook/test_{name}.py" for name in ("environment", "files")),
    "tests/rehearsal/",
    *(f"tests/port/test_{name}.py" for name in ("fast_path", "gpu_rules", "pasted", "tpu_rules")),
    *(f"tests/pytorch/test_{name}.py" for name in ("accelerator", "devices", "prediction")),
    "tests/pytorch/batching/",
    "tests/released/",
    *(f"tests/runtime/test_{name}.py" for name in ("choice", "detection", "doctor", "hints", "plans")),
    *(f"tests/trainer/test_{name}.py" for name in ("evaluator", "extensions", "snapshots", "trainer")),
    *(f"tests/trainer/test_{name}.py" for name in ("checkpoints", "triggers", "updater")),
    "tests/test_tiers.py",
]

# The workers take these files first, so that no long file is left for one worker at the end.
LONGEST_FIRST = [
    "tests/keras/test_backends.py",
    "tests/test_docs.py",
    "tests/notebook/test_bundle.py",
    "tests/pytorch/resuming/test_processes.py",
    "tests/lifecycle/",
    "tests/routes/",
    "tests/second_device/",
    "tests/kaggle/",
    "tests/pytorch/fitting/",
    "tests/pytorch/pretrained/",
    "notebooks/",
    "tests/pytorch/xla/",
    "tests/trainer/test_processes.py",
    "tests/port/",
    "tests/test_package.py",
    "tests/notebook/",
    "tests/pytorch/launching/",
    "tests/display/test_jupyterlab.py",
    "tests/test_reference.py",
]

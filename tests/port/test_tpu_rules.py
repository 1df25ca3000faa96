import pytest

from kit.port import port_file
from tests.port.porting import KERAS, XLA, found, port, rewritten

LAUNCH = "\nxmp.spawn(f)"
SCORES = "def validate(x):\n    return 0, x.cpu().numpy()\nloss, scores = validate(x)\n"
ATTENTION = "def forward(self, x):\n    q, k = x.chunk(2)\n"
PARSER = "import transformers\nparser = transformers.HfArgumentParser(transformers.TrainingArguments)\n"
XLA_REWRITES = [
    (
        "import transformers\ntransformers.TrainingArguments('out')",
        "import transformers\ntransformers.TrainingArguments('out', optim=\"adamw_torch\")",
    ),
    (PARSER + "parser.parse_dict(d)", PARSER + "parser.parse_dict(d, allow_extra_keys=True)"),
    ("d = xm.xla_device()", "d = torch_xla.device()"),
    ("n = xm.xrt_world_size(defval=1), xm.get_ordinal()", "n = xr.world_size(), xr.global_ordinal()"),
    ("n = xm.get_local_ordinal()", "n = xr.local_ordinal()"),
    ("xm.mark_step(wait=True)", "torch_xla.sync(wait=True)"),
    ("xmp.spawn(f, (a,), nprocs=8)", "torch_xla.launch(f, args=(a,))"),
    ("xmp.spawn(f, nprocs=1)", "torch_xla.launch(f, debug_single_process=True)"),
    ("xmp.spawn(f, nprocs=a or b)", "torch_xla.launch(f, debug_single_process=(a or b) == 1)"),
    ("p = pl.ParallelLoader(l, [d])\nf(p.per_device_loader(d))", "p = pl.MpDeviceLoader(l, d)\nf(p)"),
    (
        "import torch_xla.utils.serialization as xser\nxser.save(a, p)\na = xser.load(p)",
        "xm.save(a, p)\na = torch.load(p)",
    ),
    ("import torch_xla_py.data_parallel as dp", "import torch_xla.distributed.data_parallel as dp"),
    (
        "import torch_xla.distributed.data_parallel as dp\ndef f(m, l, d, c):\n  for i, (x, y) in l: pass\n"
        "run = dp.DataParallel(M)\nrun(f, l)",
        "import torch_xla.distributed.data_parallel as dp\ndef f(m, l, d, c):\n"
        "  for i, (x, y) in enumerate(l): pass\nrun = dp.DataParallel(M)\nrun(f, l)",
    ),
    (
        "torch.utils.data.DataLoader(d, shuffle=True, sampler=DistributedSampler(d))",
        "torch.utils.data.DataLoader(d, sampler=DistributedSampler(d))",
    ),
    ("os.environ.pop('TPU_PROCESS_ADDRESSES')", "os.environ.pop('TPU_PROCESS_ADDRESSES', None)"),
]
XLA_DROPPED = [
    "!curl https://example.com/env-setup.py -o pytorch-xla-env-setup.py",
    "!python pytorch-xla-env-setup.py --version 1.7 \\\n    --apt-packages libomp5",
    "os.system('python pytorch-xla-env-setup.py --version nightly')",
    "!pip install cloud-tpu-client==0.10 https://example.com/torch_xla-1.9-cp37-cp37m-linux_x86_64.whl",
    "pip install torch_xla==2.0 -f https://example.com/index.html",
    "!pip uninstall -y torch torchvision",
    "os.environ['XLA_USE_BF16'] = '1'",
    "%env XLA_DOWNCAST_BF16=1",
    "!export XLA_USE_BF16=1",
    "os.environ.setdefault('XLA_TENSOR_ALLOCATOR_MAXSIZE', '100')",
    "os.environ['XRT_TPU_CONFIG'] = 'tpu_worker;0;' + os.environ['COLAB_TPU_ADDR']",
    "os.environ['PJRT_DEVICE'] = 'CUDA'",
    "assert 'COLAB_TPU_ADDR' in os.environ, 'Pick a TPU'",
]
XLA_UNCHANGED = [
    "xm.optimizer_step(optimizer, barrier=True)",
    "m = xmp.MpModelWrapper(m)\ne = xmp.MpSerialExecutor()",
    "p = pl.ParallelLoader(l, [d]).per_device_loader(d)\nnext(p)",
    "os.environ['PJRT_DEVICE'] = 'TPU'",
]
XLA_FINDINGS = [
    ("d = xm.xla_device(fold + 1)", "todo:core-number"),
    ("import torch_xla.utils.gcsfs", "todo:removed"),
    ("url = os.environ['COLAB_TPU_ADDR'].split(':')", "todo:tpu-address"),
    ("!cd /content && python env-setup.py", "todo:old-install"),
    ("d = xm.xla_device()" + LAUNCH, "todo:early-device"),
    ("class CFG:\n    device = 'GPU'", "todo:switch"),
    ("torch_xla._XLAC._xla_metrics_report()", "warning:private"),
    ("def f(i):\n    accuracy = right / total" + LAUNCH, "warning:per-core-metric"),
    ("def f(i):\n    if auc > best:\n        xm.save(a, p)" + LAUNCH, "warning:per-core-branch"),
    ("xm.optimizer_step(optimizer)", "warning:no-barrier"),
    ("xm.optimizer_step(optimizer, barrier=True)", "note:resume"),
    ("net = Net()\nnet.parameters()\nxm.save(net, p)\ntorch.load(p)", "todo:load"),
    (SCORES + "xm.save({'scores': scores}, 'a')\ntorch.load('a')", "todo:load"),
    ("import datasets\nd = datasets.load_dataset(n).map(f)\ntorch.save(d, p)\ntorch.load(p)", "todo:load"),
    (PARSER + "transformers.Trainer(model)", "todo:fused-optimizer"),
    (PARSER + "def join(rows): pass\ntransformers.Trainer(data_collator=join)", "warning:unused-columns"),
    (ATTENTION + "    q *= 2", "todo:view-in-place"),
]
EARLY_TRANSFORMERS = [
    PARSER + "settings = {'per_gpu_eval_batch_size': 8}",
    PARSER + "print(settings.overwrite_output_dir)",
    "class Mine(transformers.DataCollator): pass",
    "trainer.train(model_path=None)",
    "model(ids, lm_labels=ids)",
    "transformers.Trainer(data_collator=lambda rows: {'masked_lm_labels': rows})",
]
XLA_SOUND = [
    PARSER + "settings = {'optim': 'adafactor'}\ntransformers.Trainer(model)",
    PARSER + "class Mine:\n    overwrite_output_dir: bool\nsettings.overwrite_output_dir",
    "net = Net()\nxm.save({'net': net.state_dict()}, p)\ntorch.load(p)",
    SCORES + "xm.save(scores, 'a')\ntorch.load('a', weights_only=False), torch.load('b')",
    ATTENTION + "    q = q.clone()\n    q *= 2",
    "import transformers\ndef forward(lm_labels): pass\nforward(lm_labels={'masked_lm_labels': 1})",
]

RESOLVER = "tf.distribute.cluster_resolver.TPUClusterResolver()"
COMPILE = 'model.compile(metrics=["mae", "accuracy"])\n'
DATA = "def data(size=8): return rows(size)\n"
KERAS_REWRITES = [
    (
        DATA
        + "tpu = tf.contrib.tpu.keras_to_tpu_model(model)\ntpu.fit(data, validation_data=lambda: data(2))",
        DATA + "tpu = model\nruntime.fit(tpu, data(), validation_data=data(2))",
    ),
    (
        DATA + "f = lambda: data(1)\nmodel.predict(x=f)",
        DATA + "f = lambda: data(1)\nruntime.predict(model, x=f())",
    ),
    (DATA + "scores = model.evaluate(data)", DATA + "scores = model.evaluate(data())"),
    ("a = tf.keras.layers.Dense(1)", "a = keras.layers.Dense(1)"),
    ("from tensorflow.keras.layers import Dense, Input", "from keras.layers import Dense, Input"),
    (
        "from keras.layers.normalization import BatchNormalization",
        "from keras.layers import BatchNormalization",
    ),
    ("from tensorflow.python.keras.layers import *", "from keras.layers import *"),
    ("from keras.utils.np_utils import to_categorical", "from keras.utils import to_categorical"),
    ("from keras.utils import np_utils\nnp_utils.to_categorical(y)", "keras.utils.to_categorical(y)"),
    (
        "from keras.preprocessing.text import one_hot\none_hot()",
        "from tensorflow.keras.preprocessing.text import one_hot\none_hot()",
    ),
    ("from keras.engine.topology import Layer", "from keras import Layer"),
    (
        "o = tf.train.RMSPropOptimizer(0.1, decay=0.5)",
        "o = keras.optimizers.RMSprop(learning_rate=0.1, rho=0.5, epsilon=1e-10)",
    ),
    (
        "model.fit_generator(g, 10, epochs=2, workers=4)",
        "runtime.fit(model, g, steps_per_epoch=10, epochs=2)",
    ),
    (
        COMPILE + "s = model.evaluate(x)",
        COMPILE + 's = list(map(runtime.evaluate(model, x).get, ["loss", "mae", "accuracy"]))',
    ),
    ("model.compile()\ns = model.evaluate(x)", 'model.compile()\ns = runtime.evaluate(model, x)["loss"]'),
    (f"s = tf.distribute.TPUStrategy({RESOLVER})\nwith s.scope(): f()", "with runtime.scope(): f()"),
    (
        f"def find():\n    try:\n        r = {RESOLVER}\n        s = tf.distribute.TPUStrategy(r)\n"
        "    except ValueError:\n        s = tf.distribute.get_strategy()\n    return s\n"
        "n = find().num_replicas_in_sync",
        "def find():\n    s = runtime\n    return s\nn = runtime.device_count",
    ),
    ("print(tf.__version__)\nf()", "f()"),
]
KERAS_UNCHANGED = [
    "from sklearn.svm import SVC\nsvc = SVC()\nsvc.fit(x, y)\nscaler.fit(x)",
    "d = tf.data.Dataset.range(3).map(lambda x: tf.cast(x, tf.float32))",
    "model.compile(metrics=[mine])\ns = model.evaluate(x)",
]
KERAS_FINDINGS = [
    ("def data(params): return rows(params)\nmodel.fit(data)", "todo:removed"),
    ("with tf.Session() as s: pass", "todo:removed"),
    ("model.predict_classes(x)", "todo:removed"),
    (f"r = {RESOLVER}\nf(r.master())", "todo:resolver"),
    ("d = tf.data.Dataset.range(3)", "warning:tensorflow"),
    ("with tf.GradientTape() as tape: pass", "todo:needs-tensorflow"),
    ("def dice(y_true, y_pred):\n    return tf.reduce_sum(y_true)", "todo:needs-tensorflow"),
    ("x = tf.keras.Input((3,))\ny = tf.square(x)", "todo:needs-tensorflow"),
    ("from transformers import TFBertModel\nTFBertModel()", "todo:needs-tensorflow"),
    (f"try:\n    r = {RESOLVER}\nexcept ValueError:\n    pass\ntf.GradientTape()", "todo:silent-fallback"),
]


def cases(xla, keras):
    groups = {"xla": (XLA, xla), "keras": (KERAS, keras)}
    return [
        pytest.param(start, case, id=f"{name}-{index}")
        for name, (start, group) in groups.items()
        for index, case in enumerate(group)
    ]


@pytest.mark.parametrize(("start", "case"), cases(XLA_REWRITES, KERAS_REWRITES))
def test_rewrite(start, case):
    assert rewritten(start, case[0]) == case[1]


@pytest.mark.parametrize("line", XLA_DROPPED)
def test_dead_set_up_is_dropped(line):
    assert rewritten(XLA, f"{line}\nf()") == "f()"


@pytest.mark.parametrize(("start", "case"), cases(XLA_UNCHANGED, KERAS_UNCHANGED))
def test_look_alikes_stay(start, case):
    assert rewritten(start, case) == case


@pytest.mark.parametrize(("start", "case"), cases(XLA_FINDINGS, KERAS_FINDINGS))
def test_finding(start, case):
    assert case[1] in found(start, case[0])


def test_wheels_named_in_variables_are_dropped():
    names = 'BUCKET = "gs://tpu-pytorch/wheels"\nWHEEL = "torch_xla-1.15-cp36-cp36m-linux_x86_64.whl"'
    assert rewritten(XLA, f'{names}\n!gsutil cp "$BUCKET/$WHEEL" .\n!pip install "$WHEEL"') == names


def test_new_imports_stay_under_the_condition_of_the_old_one():
    result = port("", "if tpu:\n    from torch_xla.core.xla_model import get_ordinal\n    get_ordinal()")
    assert result.text.endswith("if tpu:\n    import torch_xla.runtime as xr\n    xr.global_ordinal()\n")


def test_code_for_tensorflow_keeps_its_keras_and_gets_current_names():
    result = port(
        KERAS, f"s = tf.distribute.experimental.TPUStrategy({RESOLVER})\ns.run(f)\ntf.GradientTape()"
    )
    assert result.family == "tensorflow"
    assert result.text.startswith(KERAS)
    assert (
        'tf.distribute.TPUStrategy(tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local"))'
        in result.text
    )


def test_many_functions_that_import_for_themselves_are_all_ported():
    function = "def f():\n    import torch_xla.core.xla_model as xm\n    return xm.get_ordinal()\n"
    result = port("", function * 15)
    assert result.complete, result
    assert result.text.count("    import torch_xla.runtime as xr\n    return xr.global_ordinal()") == 15


@pytest.mark.parametrize("line", EARLY_TRANSFORMERS)
def test_the_early_trainer_of_transformers_is_reported(line):
    assert "todo:removed" in found(XLA, f"import transformers\n{line}")


@pytest.mark.parametrize("case", XLA_SOUND, ids=range(len(XLA_SOUND)))
def test_sound_look_alikes_are_not_reported(case):
    assert not found(XLA, case) & {"todo:load", "todo:view-in-place", "todo:removed", "todo:fused-optimizer"}


def test_a_changed_view_in_the_programs_own_module_is_reported(tmp_path):
    (tmp_path / "train.py").write_text(f"{XLA}from attention import forward\n")
    (tmp_path / "attention.py").write_text(ATTENTION + "    q = q * 2\n")
    assert port_file(tmp_path / "train.py").complete
    (tmp_path / "attention.py").write_text(ATTENTION + "    q *= 2\n")
    (todo,) = [finding for finding in port_file(tmp_path / "train.py").findings if finding.level == "todo"]
    assert todo.source == "from attention import forward"
    assert "In the module `attention`, `q *= 2`" in todo.message


def test_hub_kernels_are_turned_off_before_transformers_is_imported():
    text = port(XLA, "import transformers").text
    assert text.index('os.environ["USE_HUB_KERNELS"] = "NO"') < text.index("import transformers")
    assert "USE_HUB_KERNELS" not in port(XLA, "").text


@pytest.mark.parametrize(("attribute", "is_reported"), [("extended", True), ("__dir__()", False)])
def test_only_what_the_runtime_lacks_of_a_strategy_is_reported(attribute, is_reported):
    case = f"s = tf.distribute.TPUStrategy({RESOLVER})\nf(s.{attribute})"
    assert ("todo:strategy" in found(KERAS, case)) == is_reported

"""A complete port has no import or name that fails to resolve, and nothing that a library has removed."""

import pytest

from kit.port import port_file, port_source
from tests.isolated import case_names, run_isolated, run_python
from tests.port import library_cases
from tests.port.porting import code, notebook, port, port_notebook, rewritten

STARTS = {
    "gpu": "import torch\nx = torch.ones(1).cuda()\n",
    "xla": "import torch\nimport torch_xla.core.xla_model as xm\nx = xm.xla_device()\n",
    "keras": "import keras\nx = keras.Sequential()\n",
}
GPU = STARTS["gpu"]


def todos(result):
    return [(finding.code, finding.source) for finding in result.findings if finding.level == "todo"]


@pytest.mark.parametrize("family", STARTS)
def test_what_remains_is_listed_by_cell_and_line(tmp_path, family):
    cells = STARTS[family], "import no_such_package\n\nprint(nowhere)", "import numpy as np\nnp.asscalar(x)"
    result, _ = port_notebook(tmp_path, notebook(*cells))
    assert (result.family, result.complete) == (family, False)
    assert [(f.code, f.cell, f.line) for f in result.findings if f.level == "todo"] == [
        ("missing-module", 4, 1),
        ("undefined-name", 4, 3),
        ("removed", 5, 2),
    ]


@pytest.mark.parametrize(
    "case",
    [
        "try:\n    pass\nexcept OSError as error:\n    print(error)",
        "def f():\n    global g\n    g = 1\nf()\nprint(g)",
        "def f():\n    return later\nlater = 1",
        "for i in range(2):\n    if i:\n        print(last)\n    last = i",
        "a, *rest = [y for z in [] if (y := z)]\nprint(rest, y)",
        "class A:\n    sizes = [1]\n    total = sum(n for n in sizes)\n    name: str",
        "match x:\n    case [a, *b] | {'k': a, **b}:\n        print(a, b)\n    case int(real=c):\n        c",
        "files = !ls\nprint(files)\ndisplay(get_ipython())",
        "try:\n    unicode\nexcept NameError:\n    pass",
        "if 'model' in globals():\n    del model",
        "from torch.nn import *\nLinear(1, 1)",
        "from math import *\nsqrt(2)",
        "%run helpers.py\nhelp_me()",
        "print(__file__, __name__, (lambda a, *b, **c: (a, b, c)))",
        "try:\n    import no_such_package\nexcept ImportError:\n    no_such_package = None",
        "!pip install -q No-Such-Package==1.0\nimport no_such_package",
        "!pip install iterative-stratification\nfrom iterstrat import ml_stratifiers",
        "import sys\nsys.path.append('../input/FMix-master')\nimport fmix",
        "import seaborn\nfrom google.colab import drive",
        "import numpy as np\nnp.float = float\nnp.float(1)",
        "import pandas\nrows = []\nrows.append(1)",
        "big = 1\ndef f():\n    return big\nf()\ndel big",
        "def f(a: 'Later', b: list['Absent']): pass",
        "try:\n    absent\nexcept:\n    pass",
        "import pandas, six\nsix.iteritems({})",
    ],
)
def test_names_that_resolve_are_not_listed(case):
    assert todos(port(GPU, case)) == []


@pytest.mark.parametrize(
    ("case", "finding"),
    [
        ("nn.Linear(1, 1)", "undefined-name"),
        ("def f():\n    total += 1", "undefined-name"),
        ("def f():\n    local = 1\nprint(f'{local}')", "undefined-name"),
        ("class A:\n    n = 1\n    def f(self): return n", "undefined-name"),
        ("print(later)\nlater = 1", "undefined-name"),
        ("from torch.optim import *\nLinear(1, 1)", "undefined-name"),
        ("print('日本語', (nowhere))  # noqa", "undefined-name"),
        ("def f():\n    global best\n    best += 1", "undefined-name"),
        ("def f():\n    global best\n    return best", "undefined-name"),
        ("display(x)", "undefined-name"),
        ("xrange(3)", "undefined-name"),
        ("from no_such_package import *", "missing-module"),
        ("from torch.nn import NoSuchLayer", "removed"),
        ("torch.no_such_function(x)", "removed"),
        ("torch.nn.Linear(1, 1, no_such_argument=1)", "removed"),
        ("from torchtext.legacy import data\ndata.Field()", "removed"),
        ("from sklearn.cross_validation import KFold\nKFold(3)", "removed"),
        ("import transformers\ntransformers.TFBertModel", "removed"),
        ("from transformers import AdamW\nAdamW(x, correct_bias=False)", "removed"),
        ("from transformers import AdamW\nchoices = [AdamW]", "removed"),
        ("import transformers\nx.encode_plus('a', None, True)", "removed"),
        ("import pandas\nx = x.append(x)", "removed"),
        ("import pandas\nx = x.append(x).reset_index()", "removed"),
        ("import gym\ngym.make(x)", "removed"),
        ("import pandas\nx.ix[0]", "removed"),
        ("import pandas\nx.fillna(method='ffill')", "removed"),
        ("import numpy as np\ndef f(float): return np.float(1)", "removed"),
        ("import albumentations as A\nA.IAASharpen()", "removed"),
    ],
)
def test_what_does_not_resolve_is_listed(case, finding):
    assert finding in [name for name, _ in todos(port(GPU, case))]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import numpy as np\nx.astype(np.int), np.NaN", "import numpy as np\nx.astype(int), np.nan"),
        ("from numpy import Inf, pi\nInf", "from numpy import inf as Inf, pi\nInf"),
        ("import numpy as np\nnp.math.pi", "import numpy as np\nimport math\nmath.pi"),
        ("from sklearn.externals import joblib\njoblib.load", "import joblib\njoblib.load"),
        (
            "from sklearn.cross_validation import train_test_split\ntrain_test_split(x)",
            "from sklearn.model_selection import train_test_split\ntrain_test_split(x)",
        ),
        ("from transformers import TFBertModel, AdamW, set_seed", "from transformers import set_seed"),
        (
            "from transformers import AdamW, set_seed\nmake = lambda: AdamW(x, lr=1, eps=2)",
            "from torch.optim import AdamW\nfrom transformers import set_seed\n"
            "make = lambda: AdamW(x, lr=1, eps=2, weight_decay=0.0)",
        ),
        (
            "t.encode_plus(a, None, max_length=8, pad_to_max_length=True)",
            't(a, None, max_length=8, padding="max_length", truncation=True)',
        ),
        (
            "import transformers\nb = transformers.BertModel.from_pretrained(p)\nh, pooled = b(x)",
            "import transformers\nb = transformers.BertModel.from_pretrained(p)\n"
            "h, pooled = b(x, return_dict=False)",
        ),
        (
            "torch.optim.lr_scheduler.StepLR(o, 1, verbose=True)",
            "torch.optim.lr_scheduler.StepLR(o, 1)",
        ),
        ("it = iter(rows)\na = it.next()", "it = iter(rows)\na = next(it)"),
        (
            "import pandas as pd\npd.read_csv(p, error_bad_lines=False).drop('a', 1).as_matrix()",
            "import pandas as pd\npd.read_csv(p, on_bad_lines=\"warn\").drop('a', axis=1).to_numpy()",
        ),
        (
            "from sklearn import metrics\nmetrics.mean_squared_error(a, b, squared=False)",
            "from sklearn import metrics\nmetrics.root_mean_squared_error(a, b)",
        ),
        (
            "from sklearn.model_selection import KFold\nKFold(5, random_state=1)",
            "from sklearn.model_selection import KFold\nKFold(5)",
        ),
        (
            "import albumentations as A\nA.RandomResizedCrop(h, w, p=1), A.Cutout(4, p=0.1)",
            "import albumentations as A\nA.RandomResizedCrop((h, w), p=1), A.CoarseDropout("
            "num_holes_range=(4, 4), hole_height_range=(8, 8), hole_width_range=(8, 8), p=0.1)",
        ),
    ],
)
def test_certain_replacements_are_made(before, after):
    assert rewritten(STARTS["xla"], before) == after


def test_modules_beside_the_file_are_read_but_not_run(tmp_path):
    (tmp_path / "helpers.py").write_text("raise SystemExit\ndef clean(text): pass\n")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "nets.py").write_text("def make(net): return net.cuda()\n")
    lines = ["from helpers import absent", "clean(txt=1); other()", "import nets"]
    start = f"{GPU}import sys\nsys.path.append('lib')\nfrom helpers import *\n"
    (tmp_path / "train.py").write_text(start + "\n".join(lines))
    assert todos(port_file(tmp_path / "train.py")) == list(
        zip(["removed", "undefined-name", "other-file"], lines, strict=True)
    )


def test_a_notebook_has_its_own_built_in_names_and_written_modules(tmp_path):
    cells = GPU, "%%writefile mine.py\na = 1", "%%capture out\nimport mine", "display(out, In)", "__file__"
    result, _ = port_notebook(tmp_path, notebook(*map(code, cells)))
    assert todos(result) == [("undefined-name", "__file__")]


def test_names_are_placed_in_their_cells_whatever_comes_before(tmp_path):
    earlier = (
        "%%bash\necho a\n",
        "print 'old'",
        "from __future__ import annotations\n",
        "await x\n!ls \\\n  a",
    )
    result, _ = port_notebook(tmp_path, notebook(GPU, *earlier, "  x\r\n  %time x, one", "two"))
    assert [(f.cell, f.line) for f in result.findings if f.code == "undefined-name"] == [(8, 2), (9, 1)]


def test_ruff_ignores_the_users_settings_and_writes_nothing(tmp_path, monkeypatch):
    (tmp_path / "ruff.toml").write_text('builtins = ["nowhere"]')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUFF_OUTPUT_FILE", "report.json")
    assert todos(port_source(f"{GPU}nowhere")) == [("undefined-name", "nowhere")]
    assert [path.name for path in tmp_path.iterdir()] == ["ruff.toml"]


def test_checking_names_imports_no_library():
    source = f"{GPU}import keras, pandas, tensorflow as tf, transformers\ntf.keras.Model, pandas.nothing"
    program = (
        f"import sys, kit.port\nassert not kit.port.port_source({source!r}).complete\n"
        "print(sorted({'keras', 'pandas', 'tensorflow', 'torch', 'transformers'} & set(sys.modules)))"
    )
    done = run_python("-c", program)
    assert done.stdout == "[]\n", done.stderr


@pytest.fixture(scope="module")
def with_libraries():
    return run_isolated(library_cases, KERAS_BACKEND="jax", NO_ALBUMENTATIONS_UPDATE="1")


@pytest.mark.parametrize("case", case_names(library_cases))
def test_against_the_installed_libraries(with_libraries, case):
    assert with_libraries[case] is None, with_libraries[case]


def test_old_transforms_in_a_configuration_are_listed_if_the_program_looks_them_up():
    settings = (
        'names = """\n- [Blur, {}]\n- [Cutout, {}]\n- [RandomResizedCrop, {height: 8, width: 8}]\n"""\n'
    )
    program = f"import albumentations as A\n{settings}"
    assert port(GPU, program).complete
    assert todos(port(GPU, program + "getattr(A, names)")) == [
        ("removed", "- [Cutout, {}]"),
        ("removed", "- [RandomResizedCrop, {height: 8, width: 8}]"),
    ]


def test_the_labels_of_boxes_reach_albumentations_as_a_list():
    start = f"{GPU}import albumentations as A\nf = A.Compose([], bbox_params={{'label_fields': ['kinds']}})\n"
    case = "y = torch.ones(2)\nz = [1]\n"
    case += "f(bboxes=x, kinds=y), f(**{'bboxes': x, 'kinds': y}), f(bboxes=x, kinds=z)"
    assert rewritten(start, case) == case.replace("=y", "=y.tolist()").replace(": y", ": y.tolist()")
    assert todos(port(start, "torch.stack(f()['kinds'])")) == [("removed", "torch.stack(f()['kinds'])")]


def test_always_apply_becomes_a_probability():
    start = f"{GPU}import albumentations as A\n"
    case = "A.Blur(always_apply=True, p=0.2), A.Blur(always_apply=False, p=0.2), A.Blur(3, always_apply=True)"
    assert rewritten(start, case) == "A.Blur(p=1), A.Blur(p=0.2), A.Blur(3, p=1)"
    for unknown in ("A.Blur(always_apply=x)", "getattr(A, x)(**{'always_apply': True})"):
        assert todos(port(start, unknown)) == [("removed", unknown)]

"""Programs that choose the device, or move their model, in functions of their own."""

import pytest

from tests.port.porting import GPU, found, rewritten

ON = 'acc.device.type != "cpu"'
MOVE = "def f(x, use_cuda=True):\n    if use_cuda:\n        x = x.cuda()\n"
TRAIN = "\no = torch.optim.SGD(m.parameters())\no.step()"


@pytest.mark.parametrize(
    ("calls", "is_replaced", "findings"),
    [
        ("f(1)\nf(1, True)", True, set()),
        ("f(1, args.cuda)", True, set()),
        ("f(1, use_cuda=torch.cuda.is_available())", True, set()),
        ("f(1, False)", False, {"warning:guard"}),
        ("f(1, torch.cuda.is_available())\nf(1, use_cuda=False)", False, {"warning:guard"}),
        ("def g(on_gpu):\n    f(1, on_gpu)\ng(False)", False, {"todo:guard"}),
        ("f(1, args.cuda)\nf(1, False)", False, {"todo:guard"}),
        ("f(1, n > 2)", False, {"todo:guard"}),
        ("", False, {"todo:guard"}),
    ],
)
def test_a_flag_parameter_is_replaced_only_if_no_caller_chooses_for_itself(calls, is_replaced, findings):
    assert f"if {ON if is_replaced else 'use_cuda'}:\n        x = x.to(acc.device)" in rewritten(
        GPU, MOVE + calls
    )
    assert {each for each in found(GPU, MOVE + calls) if "guard" in each} == findings


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('x.to("cuda" if use_cuda else "cpu")', 'x.to(acc.device.type if use_cuda else "cpu")'),
        (
            'd = torch.device("cuda:0" if use_cuda else "cpu")',
            'd = torch.device(acc.device.type if use_cuda else "cpu")',
        ),
        ('dev = "cpu"\n  if use_cuda: dev = "cuda"', 'dev = "cpu"\n  if use_cuda: dev = acc.device.type'),
        ("if use_cuda and torch.cuda.is_available(): x.cuda()", f"if use_cuda and {ON}: x.to(acc.device)"),
        (
            "self.gpu = use_cuda\n  if self.gpu: x.cuda()",
            "self.gpu = use_cuda\n  if self.gpu: x.to(acc.device)",
        ),
        (
            "for x in loader:\n    if use_cuda: x = x.cuda()\n    net(x)",
            "for x in loader:\n    acc.sync()\n    if use_cuda: x = acc.shard(x).to(acc.device)\n    net(x)",
        ),
        ("T = torch.cuda.FloatTensor if use_cuda else torch.FloatTensor\n  T(1)",) * 2,
    ],
)
def test_a_caller_that_asks_for_the_cpu_keeps_it(body, expected):
    program = "def f(x, use_cuda):\n  {}\nf(1, False)"
    assert rewritten(GPU, program.format(body)) == program.format(expected)


@pytest.mark.parametrize(
    ("case", "prepared"),
    [
        (
            "class A(nn.Module): pass\nclass B(A): pass\ndef put(a): a.cuda()\nput(B())\nput(x)",
            "B()",
        ),
        ("def put(d, a):\n  a.to(d)\nm = make()\nput(device, m)\nput(device, x)", "m"),
        ("def put(a):\n  return a.cuda()\nm = put(make())\ny = put(x)", "make()"),
        ("def put(a):\n  a.cuda()\ndef g(b):\n  put(b)\nm = make()\ng(m)\nput(x)", "m"),
        ("def build():\n  body = make()\n  body.to(device)\n  return body\nm = build()", "body"),
        ("def build():\n  return make().to(device)\nm = build()", "make()"),
        ("class A(nn.Module):\n  def __init__(self):\n    self.to(device)\nm = A()", "self"),
        ("m = make().cuda().half() if a else None", "make()"),
        ("body = make().cuda()\nfit(body)\ndef fit(m): m.eval()", "make()"),
    ],
)
def test_a_model_that_a_helper_moves_is_prepared(case, prepared):
    text = rewritten(GPU, case + TRAIN)
    assert f"acc.prepare({prepared})" in text
    assert "acc.prepare(x)" not in text
    assert "acc.prepare(a)" not in text
    assert not {"todo:no-model", "warning:no-model", "warning:cpu-model"} & found(GPU, case + TRAIN)


@pytest.mark.parametrize(
    ("case", "level"),
    [
        ("m = make()\nutils.put(m, device)", "warning"),
        ("m = utils.load(path, device=device)", "warning"),
        ("m = make()\ndef fit(a, d): x.to(d)\nfit(m, device)", "todo"),
    ],
)
def test_a_helper_from_elsewhere_may_move_the_model(case, level):
    assert {each for each in found(GPU, case + TRAIN) if "no-model" in each} == {f"{level}:no-model"}

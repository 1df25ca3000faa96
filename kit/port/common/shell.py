"""Installs, shell commands and environment variables."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from kit.port.program import Program, rule
from kit.port.syntax import Node, argument, label, leaves, method, only_target, string, walk, words
from kit.runtime.removed import ADDRESS_VARIABLES, XRT_VARIABLES

_SHELL_CALLS = (
    "os.system",
    *(f"subprocess.{name}" for name in ("run", "call", "check_call", "check_output")),
)
_OLD_SET_UP = re.compile(
    r"^(sudo )?((curl|wget|python3?) .*env-setup\.py|gsutil .*(tpu-pytorch|pytorch-xla)"
    r"|apt(-get)? (-\S+ )*install( (-\S+|libomp5|libopenblas-dev))+$)|^%?tensorflow_version"
)
_PIP = re.compile(r"\bpip3? +(-\S+ +)*(un)?install\b")
_FRAMEWORK = re.compile(
    r"(.*/)?(torch|torchvision|torchaudio|torch[-_]xla|cloud[-_]tpu[-_]client|libtpu(-nightly)?"
    r"|tensorflow(-gpu|-tpu)?|keras|pytorch[-_]trainer)($|[=<>~\[@]|-(\d|nightly).*\.whl)",
    re.IGNORECASE,
)
_TAKE_A_VALUE = ("-f", "--find-links", "-i", "--index-url", "--extra-index-url")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?|\{(\w+)\}")
OLD_ADDRESS = re.compile(rf"\b({'|'.join(ADDRESS_VARIABLES)})\b")
_OLD_INSTALL = r"env-setup\.py|install .*(torch[-_]xla|cloud-tpu-client|\btorch(vision)?==)"
_RUNS_A_FILE = re.compile(r"\b(python3?|torchrun)\b.*\w\.py\b")
_OLD_CODE = r"\.cuda\b|['\"]cuda|torch_xla|\bxm\.|TPUClusterResolver|\.backward\("
_USE_SET_UP = (
    "This installs a framework that today's runtimes cannot use. Remove it: `kit.setup` does that job."
)


@rule("env-setup.py, pinned wheels and other installs of the framework are replaced by kit.setup")
def rewrite_installs(program: Program) -> None:
    for statement, command in _commands(program):
        expanded = _expand(program, command)
        if _OLD_SET_UP.search(expanded):
            program.edit.remove(statement)
        elif pip := _PIP.search(command):
            _rewrite_pip(program, statement, command, pip.end())


def shell_code(program: Program) -> list[tuple[Node, str]]:
    """Each magic, and each call that runs a shell command, with its text."""
    return [*program.magics(), *((call, program.text(call)) for call in program.calls(*_SHELL_CALLS))]


def _commands(program: Program) -> Iterator[tuple[Node, str]]:
    """Each statement that only runs one shell command, and that command."""
    found: list[tuple[Node, str]] = [magic for magic in program.magics() if isinstance(magic[0], cst.Expr)]
    for call in filter(program.is_statement, program.calls(*_SHELL_CALLS)):
        if given := argument(call, 0):
            texts = [n.value if type(n) is cst.FormattedStringText else string(n) for n in walk(given)]
            found.append((program.parents[call], " ".join(filter(None, texts))))
    for statement, text in found:
        command = " ".join(text.replace("\\\n", " ").replace("\\\r\n", " ").lstrip("!% ").split())
        command = re.sub(r" (#.*|[12&]?> ?/dev/null.*)", "", command)
        if not re.search(r"&&|;|\|", command):
            yield statement, command


def _expand(program: Program, command: str) -> str:
    """Fill in `$NAME` and `{NAME}` where the program gives the name a text."""

    def value(match: re.Match[str]) -> str:
        values = program.global_named(match[1] or match[2]).values(1)
        texts = [string(node) for value in values for node in walk(value)]
        return next(filter(None, texts), match[0]).replace("{}", "0")

    return _VARIABLE.sub(value, command)


def _rewrite_pip(program: Program, statement: Node, command: str, start: int) -> None:
    words = command[start:].split()
    is_value = [index > 0 and words[index - 1] in _TAKE_A_VALUE for index in range(len(words))]
    packages = [word for word, skip in zip(words, is_value, strict=True) if not skip and word[0] != "-"]
    ours = [word for word in packages if _FRAMEWORK.match(_expand(program, word).strip("\"'"))]
    if ours and ours == packages:
        program.edit.remove(statement)
    elif ours and not isinstance(getattr(statement, "value", None), cst.Call):
        text = program.text(statement)
        for word in ours:
            text = re.sub(rf"[ \t]+{re.escape(word)}(?!\S)", "", text)
        # The framework's own index holds none of the other packages.
        program.edit.replace(statement, re.sub(r" +(-i|--index-url) +\S*pytorch\.org\S*", "", text))


@rule("settings and assertions for TPU runtimes that no longer exist are dropped")
def rewrite_environment(program: Program) -> None:
    for statement, name, value in environment_settings(program):
        is_ignored = name in XRT_VARIABLES or name.startswith("XRT_")
        if is_ignored or (name == "PJRT_DEVICE" and value in ("CUDA", "GPU")):
            program.edit.remove(statement)
    for assertion in program.every(cst.Assert):
        if OLD_ADDRESS.search(words(assertion.test)):
            program.edit.remove(assertion)
    for choice in program.every(cst.If):
        if OLD_ADDRESS.search(words(choice.test)) and all(type(leaf) is cst.Raise for leaf in leaves(choice)):
            program.edit.remove(choice)
    for call in program.calls("os.environ.pop"):
        if len(call.args) == 1 and re.search("TPU", string(call.args[0].value) or ""):
            program.edit.replace(call.args[0], call.args[0], ", None")


def environment_settings(program: Program) -> Iterator[tuple[Node, str, str]]:
    """Statements that set an environment variable, with its name and value."""
    for environ in program.uses("os.environ"):
        statement, call = program.statement(environ), program.method_on(environ)
        if isinstance(statement, cst.Assign) and only_target(statement) is program.parents[environ]:
            yield statement, label(program.parents[environ]), string(statement.value) or ""
        elif call and method(call) == "setdefault" and program.is_statement(call):
            yield statement, string(argument(call, 0)) or "", string(argument(call, 1)) or ""
    for statement, command in _commands(program):
        if match := re.fullmatch(r"(?:export|env|set_env) (\w+) ?[= ] ?(\S*)", command):
            yield statement, match[1], match[2].strip("\"'")


def check(program: Program) -> None:
    """Report set-up that could not be replaced, and code that no rule can reach."""
    for cell in program.cells:
        if cell.magic:
            program.report_text(cell, _OLD_INSTALL, "todo", "old-install", _USE_SET_UP)
            program.report_text(
                cell,
                _OLD_CODE,
                "todo",
                "cell-magic",
                f"Code under %%{cell.magic} is not rewritten. Save it as a .py file and port that.",
            )
    for node, text in shell_code(program):
        if re.search(_OLD_INSTALL, text):
            program.todo(node, "old-install", _USE_SET_UP)
        elif _RUNS_A_FILE.search(text.replace("%run", "python")) and "setup.py" not in text:
            program.warn(node, "other-file", "This runs another file. If that one trains, port it too.")
    for node in program.every(cst.SimpleString):
        if OLD_ADDRESS.fullmatch(node.raw_value):
            program.todo(
                node,
                "tpu-address",
                "Remote TPUs are gone, and this variable is never set: the chips "
                "are in the machine. Remove the code that reads it.",
            )

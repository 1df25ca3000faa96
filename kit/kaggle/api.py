"""The calls to Kaggle, through kagglesdk. No other module sees the credentials."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import requests
from kagglesdk import KaggleClient, KaggleCredentials, get_access_token_from_env
from kagglesdk.kernels.types import kernels_api_service as kernels
from kagglesdk.security.types.oauth_service import IntrospectTokenRequest
from requests.adapters import HTTPAdapter

from kit._atomic import atomic_path
from kit.errors import KitError
from kit.notebook.kaggle import SOURCES
from kit.notebook.metadata import ACCELERATORS

T = TypeVar("T")

# The pauses between the attempts at a call. They add up to about an hour.
BACK_OFF_SECONDS = (2, 4, 8, 15, 30, 60, 120, *[300] * 11)
_TIMEOUT_SECONDS = 120
_MAKE_TOKEN = (
    "Make an API token at https://www.kaggle.com/settings, and put it in the file ~/.kaggle/access_token or "
    "in the variable KAGGLE_API_TOKEN."
)


class RefusedError(KitError):
    """Kaggle gave an answer that another attempt would not change."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Version(NamedTuple):
    """A saved version of a notebook, and the inputs that Kaggle left out of it."""

    number: int
    dropped: list[str]


class _WithTimeout(HTTPAdapter):
    """kagglesdk sets no timeout, so a call would hang for ever after a laptop has slept."""

    def send(self, request: Any, *arguments: Any, **options: Any) -> requests.Response:
        options["timeout"] = _TIMEOUT_SECONDS
        return super().send(request, *arguments, **options)


def _client(**credentials: str) -> KaggleClient:
    client = KaggleClient(**credentials).__enter__()
    for scheme in ("http://", "https://"):
        client.http_client()._session.mount(scheme, _WithTimeout())
    return client


def _legacy_key() -> tuple[str, str] | None:
    """Look where Kaggle's own command does."""
    if (user := os.environ.get("KAGGLE_USERNAME")) and (key := os.environ.get("KAGGLE_KEY")):
        return user, key
    own = os.environ.get("KAGGLE_CONFIG_DIR")
    for folder in (
        [own] if own else ["~/.kaggle", f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/kaggle"]
    ):
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(Path(folder, "kaggle.json").expanduser().read_bytes())
            return saved["username"], saved["key"]
    return None


class Kaggle:
    """One account. A notebook is named as "OWNER/SLUG"."""

    def __init__(self) -> None:
        self.user, self._secret, self._login = "", "", None
        if token := (get_access_token_from_env()[0] or "").strip():
            self._secret, self._client = token, _client(api_token=token)
            request = _filled(IntrospectTokenRequest(), token=token)
            reply = self._call(lambda: self._client.security.oauth_client.introspect_token(request))
            self.user = reply.username if reply.active else ""
        elif key := _legacy_key():
            self.user, self._secret = key
            self._client = _client(username=self.user, password=self._secret)
        elif login := KaggleCredentials.load(_client()):
            self.user, self._login = login.get_username(), login
            self._call(self._renew)
        else:
            raise KitError(f"No Kaggle credentials were found. {_MAKE_TOKEN}")
        if not self.user:
            raise KitError(f"Kaggle does not accept these credentials. {_MAKE_TOKEN}")

    def _renew(self) -> None:
        """The token of `kaggle auth login` lasts for 12 hours, which is less than a run."""
        assert self._login
        self._login.refresh_access_token()
        self._secret = self._login.get_access_token()
        self._client = _client(api_token=self._secret)

    @property
    def _kernels(self) -> Any:
        return self._client.kernels.kernels_api_client

    def holds_secret(self, text: str) -> bool:
        return bool(self._secret) and self._secret in text

    def _call(self, attempt: Callable[[], T]) -> T:
        """Repeat a call after a network error, a 429 or a 5xx. Messages never quote a request or its URL."""
        may_renew, must_renew = bool(self._login and self._secret), False
        for pause in (*BACK_OFF_SECONDS, None):
            try:
                if must_renew:
                    self._renew()
                    must_renew = False
                return attempt()
            except requests.HTTPError as error:
                code, said, asked = _answer(error.response)
                problem = f"it answered {code} {said.replace(self._secret or 'TOKEN', 'TOKEN')}".strip()
                if code == 401 and may_renew:
                    may_renew, must_renew = False, True
                    continue
                if code == 401:
                    raise KitError(f"Kaggle does not accept these credentials. {_MAKE_TOKEN}") from None
                if code != 429 and code < 500:
                    raise RefusedError(f"Kaggle refused a request: {problem}", code) from None
                pause = pause and max(pause, asked)
            except (requests.RequestException, json.JSONDecodeError) as error:
                problem = type(error).__name__
            if pause is not None:
                print(f"Kaggle cannot be reached ({problem}). Trying again in {pause} s.", flush=True)
                time.sleep(pause)
        raise KitError(
            f"Kaggle cannot be reached ({problem}). Run the same command later to pick the run up."
        )

    def quota(self, accelerator: str) -> tuple[float | None, datetime | None]:
        """Return the hours left this week, if Kaggle tells them, and when the quota refreshes."""
        request = kernels.ApiGetAcceleratorQuotaStatisticsRequest()
        reply = self._call(lambda: self._kernels.get_accelerator_quota_statistics(request))
        if (quota := getattr(reply, f"{accelerator}_quota")) is None:
            return None, None
        times = (quota.total_time_allowed, quota.time_used, quota.time_reserved)
        allowed, used, reserved = (each.total_seconds() / 3600 if each else 0.0 for each in times)
        refresh = reply.quota_refresh_time
        return max(0.0, allowed - used - reserved), refresh and refresh.replace(tzinfo=refresh.tzinfo or UTC)

    def _get(self, notebook: str) -> Any:
        try:
            return self._call(
                lambda: self._kernels.get_kernel(_about(kernels.ApiGetKernelRequest(), notebook))
            )
        except RefusedError as error:
            if error.code in (403, 404):  # Kaggle answers as it does for a stranger's private notebook.
                return None
            raise

    def source(self, notebook: str) -> str | None:
        """Return the text of the notebook's newest version, or None if there is no such notebook."""
        return None if (reply := self._get(notebook)) is None else str(reply.blob.source)

    def find(self, notebook: str, mark: str, sources: Mapping[str, list[str]]) -> Version | None:
        """Return the newest version if its text has `mark`. This stands in for a push's lost reply."""
        if (reply := self._get(notebook)) is None or mark not in reply.blob.source:
            return None
        dropped = []
        for kind, asked in sources.items():
            # Kaggle may respell a name, so only a shorter list shows that one is missing.
            kept = [name.lower() for name in getattr(reply.metadata, f"{kind}_data_sources") or ()]
            dropped += [name for name in asked if len(kept) < len(asked) and name.lower() not in kept]
        return Version(reply.metadata.current_version_number, dropped)

    def push(
        self,
        notebook: str,
        text: str,
        mark: str,
        *,
        sources: Mapping[str, list[str]],
        accelerator: str | None,
        internet: bool,
    ) -> Version:
        """Save a private version and start its session, exactly once. `mark` is found only in this text."""
        request = _filled(
            kernels.ApiSaveKernelRequest(),
            slug=notebook,
            new_title=notebook.partition("/")[2].replace("-", " "),  # Kaggle derives the slug from this.
            text=text,
            language="python",
            kernel_type="notebook",
            is_private=True,
            enable_internet=internet,
            enable_gpu=accelerator == "gpu",
            enable_tpu=accelerator == "tpu",
            machine_shape=ACCELERATORS[accelerator].kaggle_machine_shape if accelerator else None,
            **{f"{kind}_data_sources": names for kind, names in sources.items()},
        )
        was_sent = False

        def attempt() -> Version:
            nonlocal was_sent
            if was_sent and (version := self.find(notebook, mark, sources)):
                return version
            was_sent = True
            reply = self._kernels.save_kernel(request)
            if reply.error:
                raise RefusedError(f"Kaggle refused the notebook: {reply.error}")
            if not reply.version_number or not reply.ref.lower().endswith(notebook.lower()):
                raise KitError(
                    f"Kaggle did not save a version of {notebook}, but answered with {reply.ref!r}. If "
                    f"{reply.url or 'that notebook'} has a session, stop it. Then choose another -o."
                )
            dropped = [name for kind in SOURCES for name in getattr(reply, f"invalid_{kind}_sources") or ()]
            return Version(reply.version_number, dropped)

        return self._call(attempt)

    def status(self, notebook: str, version: int) -> tuple[str, str]:
        """Return the session's state, such as "QUEUED", and Kaggle's message if it failed."""
        request = _about(kernels.ApiGetKernelSessionStatusRequest(), notebook, version)
        reply = self._call(lambda: self._kernels.get_kernel_session_status(request))
        return reply.status.name, reply.failure_message

    def live_log(self, notebook: str, version: int) -> Iterator[str]:
        """Yield the log from its beginning, until it ends or the connection does."""
        request = _about(kernels.ApiGetKernelSessionLogsStreamRequest(), notebook, version)
        # A run does not depend on its live log, and the whole log comes with the output.
        with (
            suppress(requests.RequestException),
            self._kernels.get_kernel_session_logs_stream(request) as reply,
        ):
            if not reply.headers.get("Content-Type", "").startswith("text/event-stream"):
                yield _log_text(reply.content.decode(errors="replace"))
                return
            for line in reply.iter_lines():
                name, _, event = line.decode(errors="replace").partition(":")
                if name == "data" and event.strip() == "END_OF_LOG":
                    return
                if name == "data":
                    yield _log_text(event)

    def output(self, notebook: str, version: int) -> tuple[dict[str, str], str]:
        """Return the signed URL of each file that a session left, by its name, and the session's log."""
        request = _about(kernels.ApiListKernelSessionOutputRequest(), notebook, version)
        files: dict[str, str] = {}
        log, request.page_size = "", 100
        while True:
            reply = self._call(lambda: self._kernels.list_kernel_session_output(request))
            files |= {file.file_name: file.url for file in reply.files or ()}
            log = log or reply.log
            if not reply.next_page_token:
                return files, _log_text(log) if log else ""
            request.page_token = reply.next_page_token

    def download(self, url: str, path: Path) -> None:
        def attempt() -> None:
            # The URL is signed and leads to another host, so it gets no credentials.
            with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
                reply.raise_for_status()
                with atomic_path(path) as partial, partial.open("wb") as file:
                    file.writelines(reply.iter_content(2**20))

        self._call(attempt)


def _filled(request: T, **fields: Any) -> T:
    for name, value in fields.items():
        setattr(request, name, value)
    return request


def _about(request: T, notebook: str, version: int | None = None) -> T:
    """Naming the version ensures that the answer is not about the session before it."""
    user, _, slug = notebook.partition("/")
    return _filled(request, user_name=user, kernel_slug=slug, version_label=version and f"v{version}")


def _answer(response: Any) -> tuple[int, str, int]:
    """Return an error's code, which may be in the body of a 200, its message, and the seconds to wait."""
    wait = response.headers.get("Retry-After", "")
    code, message, seconds = response.status_code, "", int(wait) if wait.isdecimal() else 0
    with suppress(ValueError, TypeError, AttributeError):
        body = response.json()
        body = body.get("error", body)
        code, message = max(code, int(body.get("code", 0))), str(body.get("message", ""))[:300]
    return code, message, seconds


def _log_text(text: str) -> str:
    """Join the text of one JSON event or of an array of them. Anything else is a plain line."""
    try:
        events = json.loads(text)
        return "".join(event.get("data", "") for event in (events if isinstance(events, list) else [events]))
    except (ValueError, TypeError, AttributeError):
        return f"{text.removeprefix(' ')}\n"

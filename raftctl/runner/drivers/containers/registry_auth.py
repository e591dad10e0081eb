"""Logs in to a registry on behalf of `ctr`, for a password that `ctr` cannot be given.

`ctr` takes a password as an argument, which any user could read, or as one line at a prompt. For a password of several
lines, such as a cloud account's key file, the daemon answers the registry's challenge itself, and gives `ctr` the
resulting `Authorization` header.
"""

import base64
import ssl
from urllib.parse import urlencode, urlsplit

import msgspec

from statemachine.kernel.errors import Conflict
from statemachine.model.containers.registries import Login

_TIMEOUT, _MAX_ANSWER = 30.0, 2**20


class LoginFailed(Conflict):
    """The registry or its token server gave no token. `is_outage` says whether it was down or overloaded."""

    def __init__(self, message: str, *, is_outage: bool = False) -> None:
        super().__init__(message)
        self.is_outage = is_outage


class _Token(msgspec.Struct):
    """A token server's answer, which may use either name."""

    token: str = ""
    access_token: str = ""


def authorization(url: str, repository: str, login: Login) -> str:
    """Return the `Authorization` header for pulling from a repository of the registry at `url`. This blocks."""
    import urllib.request  # Few daemons need Python's HTTP client, which is slow to import.

    basic = "Basic " + base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    scheme, _, details = _get(f"{url}/v2/", login, None)[0].partition(" ")
    if scheme.lower() != "bearer":
        return basic
    pairs = (each.partition("=") for each in urllib.request.parse_http_list(details))
    challenge = {name.lower(): value.strip('"') for name, _, value in pairs}
    realm = challenge.get("realm", "")
    if not realm.startswith(("https://", "http://") if login.plain_http else "https://"):
        raise LoginFailed(f"its registry's token server, {realm[:200]!r}, does not have an HTTPS address")
    query = urlencode({"service": challenge.get("service", ""), "scope": f"repository:{repository}:pull"})
    try:
        answer = msgspec.json.decode(
            _get(f"{realm}{'&' if '?' in realm else '?'}{query}", login, basic)[1], type=_Token
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise LoginFailed("its registry's token server did not answer with a token", is_outage=True) from None
    return f"Bearer {answer.token or answer.access_token}"


def _get(url: str, login: Login, credentials: str | None) -> tuple[str, bytes]:
    """Return the challenge and the body of an answer. Without credentials, 401 is the expected answer."""
    import http.client
    import urllib.error
    import urllib.request

    try:
        context, request = ssl.create_default_context(), urllib.request.Request(url)
        if login.authority:
            context.load_verify_locations(cadata=login.authority)
        if credentials:
            request.add_unredirected_header("Authorization", credentials)
        with urllib.request.urlopen(request, timeout=_TIMEOUT, context=context) as answer:
            return "", answer.read(_MAX_ANSWER)
    except urllib.error.HTTPError as refusal:
        refusal.close()
        if refusal.code == 401 and not credentials:
            return refusal.headers.get("WWW-Authenticate", ""), b""
        message = f"{urlsplit(url).netloc} answers {refusal.code} {refusal.reason[:100]}"
        raise LoginFailed(message, is_outage=refusal.code in (408, 429) or refusal.code >= 500) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        message = f"cannot reach {url.partition('?')[0][:200]}: {getattr(error, 'reason', error)}"
        raise LoginFailed(message, is_outage=True) from None

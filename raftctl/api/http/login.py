"""The pages with which a browser exchanges a token for a cookie, and gives the cookie up again."""

import re
from http import HTTPStatus
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl

import jinja2
from litestar import Request, Response, Router, get, post
from litestar.datastructures import Cookie

import statemachine as sm
from raftctl.api.http import errors, login_path
from raftctl.api.http.access import Logins

_PAGE = jinja2.Template(resources.files(__package__).joinpath("login.html").read_text("utf-8"), autoescape=True)
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


def router(logins: Logins) -> Router:
    def page(target: str, error: sm.Error | None = None) -> Response[str]:
        text = _PAGE.render(
            takes_user_tokens=logins.takes_user_tokens,
            login_path=login_path.current.get(),
            next=_own(target),
            error=error and str(error),
        )
        return Response(text, media_type="text/html", status_code=errors.status_of(error) if error else HTTPStatus.OK)

    async def exchange(token: str, target: str) -> Response[str]:
        try:
            if not (subject := logins.subject_of(token.strip())):
                raise sm.Denied("the token is not valid, or has been used already", code="token_invalid")
            async with logins.visit(subject):
                path = login_path.new()
                return _redirect(path + _own(target), await logins.cookies.begin(subject, path))
        except sm.Error as error:
            return page(target, error)

    @get("/login")
    async def show_form(request: Request[Any, Any, Any]) -> Response[str]:
        target, token = request.query_params.get("next", "/"), request.query_params.get("token")
        if logins.takes_user_tokens:  # A user's token is never taken from a URL, which browsers and proxies record.
            return page(target)
        return await exchange(token, target) if token else page(target)

    @post("/login")
    async def log_in(request: Request[Any, Any, Any]) -> Response[str]:
        form = dict(parse_qsl((await request.body()).decode(errors="replace")))
        return await exchange(form.get("token", ""), form.get("next", "/"))

    @post("/logout")
    async def log_out(request: Request[Any, Any, Any]) -> Response[str]:
        path = login_path.current.get()
        return _redirect(f"{path}/login", await logins.cookies.end(request.cookies, path))

    return Router("/", route_handlers=[show_form, log_in, log_out], include_in_schema=False)


def _own(target: str) -> str:
    """Return `target` if it is a path of this server, and otherwise the first page."""
    return target if _OWN_PATH.fullmatch(target) else "/"


def _redirect(location: str, cookie: Cookie) -> Response[str]:
    return Response(
        "", status_code=HTTPStatus.SEE_OTHER, headers={"Location": location}, cookies=[cookie], media_type="text/plain"
    )

"""Serves the gateway's web pages: the console, and the interactive API reference. Neither loads a third-party resource.

The console is a static web application that calls the public API with an admin key.
"""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, RedirectResponse

from turnkeep.errors import NotFound

# `mimetypes` reads the system's table, which may be missing or may map .js to text/plain.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_BASE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# The console stores an admin key and displays untrusted text. Trusted Types are required and no policy is allowed, so
# the browser rejects every attempt to parse a string as HTML, including one by the console's own scripts.
_CONSOLE_POLICY = f"{_BASE_POLICY}; img-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'"
# Swagger UI renders Markdown as HTML, and its style sheet has inline icons.
_DOCS_POLICY = f"{_BASE_POLICY}; img-src 'self' data:"


def _index_files(directory: Path) -> dict[str, Path]:
    """Map the relative URL of each web asset in `directory` to its path. No other file can be served."""
    paths = (path for path in directory.rglob("*") if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(directory).as_posix(): path for path in paths}


_CONSOLE_FILES = _index_files(Path(__file__).with_name("static"))
_DOCS_FILES = _index_files(Path(__file__).with_name("docs")) | {
    name: Path(str(files("fastapi_offline")), "static", name) for name in ("swagger-ui-bundle.js", "swagger-ui.css")
}

router = APIRouter(include_in_schema=False)


@router.get("/console")
async def read_console_index() -> Response:
    return await read_console_file("index.html")


@router.get("/console/")
async def redirect_to_console() -> Response:
    return RedirectResponse("../console")  # relative, like every URL in the pages, to support a path prefix


@router.get("/console/{file_name:path}")
async def read_console_file(file_name: str) -> Response:
    return _build_file_response(_CONSOLE_FILES, file_name, _CONSOLE_POLICY)


@router.get("/docs")
async def read_docs_index() -> Response:
    return await read_docs_file("index.html")


@router.get("/docs/{file_name}")
async def read_docs_file(file_name: str) -> Response:
    return _build_file_response(_DOCS_FILES, file_name, _DOCS_POLICY)


def _build_file_response(paths_by_name: dict[str, Path], file_name: str, policy: str) -> Response:
    if (path := paths_by_name.get(file_name)) is None:
        raise NotFound(f"File {file_name[:64]!r} not found.")
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=headers)

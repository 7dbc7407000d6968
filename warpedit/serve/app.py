"""The web application over one workspace."""

from pathlib import Path

from fastapi import Depends, FastAPI, Request

from warpedit import __version__
from warpedit.errors import WarpeditError
from warpedit.serve import pages, routes
from warpedit.serve.guard import Guard
from warpedit.serve.metrics import RequestTimer
from warpedit.serve.replies import explain_failures
from warpedit.serve.schemas import Failure
from warpedit.serve.service import LiveWorkspace, Service


def create_app(
    live: LiveWorkspace, *, token: str | None = None, read_only: bool = False, library: Path | None = None
) -> FastAPI:
    """The application that serves a workspace.

    Args:
        live: The workspace.
        token: If given, every request for data must bear it.
        read_only: Whether to refuse every change.
        library: A folder or a file of unlabelled inputs, to find classes in.
    """
    service = Service(live, read_only, library)

    app = FastAPI(
        title="warpedit",
        version=__version__,
        description="Classify photos or sentences, and change the classes while the model goes on answering.",
        lifespan=lambda app: service.running(),
        docs_url=None,  # FastAPI's own pages load their scripts from other sites
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    for router in (routes.reading, routes.changing):
        failures: dict = {status: {"model": Failure} for status in ("4XX", "5XX")}
        app.include_router(router, responses=failures, dependencies=[Depends(_refuse_unused_options)])
    app.include_router(pages.router)
    app.add_middleware(Guard, token=token)
    app.add_middleware(RequestTimer, metrics=service.metrics)
    explain_failures(app)
    return app


async def _refuse_unused_options(request: Request) -> None:
    known = [option.alias for option in request.scope["route"].dependant.query_params]
    if unused := set(request.query_params) - set(known):
        raise WarpeditError(f"There is no option {min(unused)[:100]!r} here. It takes {', '.join(known) or 'none'}.")

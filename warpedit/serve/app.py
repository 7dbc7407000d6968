"""The web application over one workspace."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI, Request

from warpedit import __version__
from warpedit.errors import WarpeditError
from warpedit.serve import changing, pages, reading
from warpedit.serve.guard import Guard
from warpedit.serve.live import LiveWorkspace
from warpedit.serve.replies import explain_failures
from warpedit.serve.schemas import Failure
from warpedit.serve.service import Service


def create_app(live: LiveWorkspace, *, token: str | None = None, read_only: bool = False) -> FastAPI:
    service = Service(live, read_only)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with service.running():
            yield

    app = FastAPI(
        title="warpedit",
        version=__version__,
        description="Classify photos or sentences, and change the classes while the model goes on answering.",
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own pages load their scripts from other sites
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    for router in (reading.router, changing.router):
        failures: dict = {status: {"model": Failure} for status in ("4XX", "5XX")}
        app.include_router(router, responses=failures, dependencies=[Depends(_refuse_unused_options)])
    app.include_router(pages.router)
    app.add_middleware(Guard, token=token)
    explain_failures(app)
    return app


async def _refuse_unused_options(request: Request) -> None:
    known = [option.alias for option in request.scope["route"].dependant.query_params]
    if unused := set(request.query_params) - set(known):
        raise WarpeditError(f"There is no option {min(unused)[:100]!r} here. It takes {', '.join(known) or 'none'}.")

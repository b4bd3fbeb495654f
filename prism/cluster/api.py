"""The manager's HTTP service."""

import asyncio
import socket

from aiohttp import web

from prism.cluster.access import is_authorised
from prism.cluster.channel import LINK_HEADER, UPGRADE
from prism.cluster.manager_service import ManagerService
from prism.cluster.spec import ClusterSpec
from prism.links import open_link

SERVICE = web.AppKey("service", ManagerService)
TOKEN = web.AppKey("token", str)
routes = web.RouteTableDef()


@routes.get("/join")
async def join(request: web.Request) -> web.Response:
    """Hands the connection over to the manager, which then owns the only descriptor of it."""
    if not is_authorised(request.headers.get("Authorization"), request.app[TOKEN]):
        raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"})
    if request.headers.get("Upgrade") != UPGRADE or request.transport is None:
        raise web.HTTPUpgradeRequired(headers={"Upgrade": UPGRADE})
    service = request.app[SERVICE]
    connection = request.transport.get_extra_info("socket").dup()
    request.transport.abort()
    lines = ["HTTP/1.1 101 Switching Protocols", "Connection: Upgrade", f"Upgrade: {UPGRADE}"]
    connection.send("\r\n".join([*lines, f"{LINK_HEADER}: {service.spec.link}", "", ""]).encode())
    service.accept(connection)
    return web.Response()


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    installer = service.manager.installer
    return web.json_response({"ready": service.is_ready, "installed": len(installer.installations)})


@routes.get("/counters")
async def counters(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    names = list(service.spec.switches)
    reports = await asyncio.gather(*(service.ask(name, "report") for name in names))
    return web.json_response(dict(zip(names, reports, strict=True)))


async def serve_manager(spec: ClusterSpec, listener: socket.socket, token: str | None) -> None:
    """Runs until it is cancelled."""
    service = ManagerService(spec, open_link(spec.link, None, listener.getsockname()[0]))
    app = web.Application()
    app[SERVICE] = service
    app[TOKEN] = token or ""
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024).start()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
        service.close()

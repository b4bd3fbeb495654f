"""The manager's HTTP service. See docs/api.md."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from prism.cluster import observer
from prism.cluster.access import EVERYWHERE, foreign_page, is_authorised, is_loopback
from prism.cluster.channel import LINK_HEADER, UPGRADE
from prism.cluster.descriptors import prepare_for_many_members
from prism.cluster.live_capture import Limits, LiveCapture
from prism.cluster.manager_service import ManagerService
from prism.cluster.observer import Survey
from prism.cluster.spec import ClusterSpec
from prism.errors import InputError
from prism.links.faults import NO_FAULTS
lazy from prism.cluster.cluster_file import FaultsSection
lazy from prism.cluster.metrics import CONTENT_TYPE, exposition
lazy from prism.documents import parse_document

SERVICE = web.AppKey("service", ManagerService)
TOKEN = web.AppKey("token", str)
CAPTURING = web.AppKey("capturing", asyncio.Lock)
LONGEST_BODY = 64 << 10
_READ_SECONDS = 10.0  # for a body to come, and for a capture's reader to take a chunk
_DASHBOARD = Path(__file__).with_name("dashboard")
_ASSET_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
routes = web.RouteTableDef()


def _refusal(status: int, text: str) -> web.Response:
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return web.json_response({"error": text}, status=status, headers=challenge)


@web.middleware
async def guard(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    token, route = request.app[TOKEN], request.match_info.handler
    if route is not dashboard and (reason := foreign_page(request.headers, bool(token))):
        return _refusal(403, reason)
    is_guarded = request.method not in ("GET", "HEAD") or route in (join, capture)
    if is_guarded and not is_authorised(request.headers.get("Authorization"), token):
        return _refusal(401, "this needs the cluster's token, as in `Authorization: Bearer TOKEN`")
    try:
        return await handler(request)
    except InputError as error:
        return _refusal(400, str(error))
    except web.HTTPClientError as error:
        return _refusal(error.status, error.text or error.reason)


@routes.get("/")
@routes.get(r"/{name:dashboard\.(?:css|js)}")
async def dashboard(request: web.Request) -> web.Response:
    path = _DASHBOARD / request.match_info.get("name", "index.html")
    return web.Response(text=path.read_text("utf-8"), content_type=_ASSET_TYPES[path.suffix])


@routes.get("/join")
async def join(request: web.Request) -> web.Response:
    """Hands the connection over to the manager, which then owns the only descriptor of it."""
    if request.headers.get("Upgrade") != UPGRADE or request.transport is None:
        raise web.HTTPUpgradeRequired(text=f"only members join, with `Upgrade: {UPGRADE}`")
    service = request.app[SERVICE]
    try:
        connection = request.transport.get_extra_info("socket").dup()
    except OSError:  # out of descriptors; the member tries again
        return web.Response()
    finally:
        request.transport.abort()
    link = service.spec.link
    if service.spec.manager_interface and is_loopback(request.remote or ""):
        link += f" {service.spec.manager_interface}"  # where this host's ranks are, by default
    lines = ["HTTP/1.1 101 Switching Protocols", "Connection: Upgrade", f"Upgrade: {UPGRADE}"]
    with suppress(OSError):  # it shows again when the channel is read
        connection.send("\r\n".join([*lines, f"{LINK_HEADER}: {link}", "", ""]).encode())
    service.accept(connection)
    return web.Response()


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    return web.json_response(observer.health(request.app[SERVICE]))


@routes.get("/health/{member}")
async def member_health(request: web.Request) -> web.Response:
    name, members = request.match_info["member"], observer.topology(request.app[SERVICE])
    for member in members["switches"] + members["ranks"]:
        if member["name"] == name:
            return web.json_response(member, status=200 if member["state"] == "ready" else 503)
    raise web.HTTPNotFound(text=f"there is no switch or rank {name!r}")


@routes.get("/topology")
async def topology(request: web.Request) -> web.Response:
    return web.json_response(observer.topology(request.app[SERVICE]))


@routes.get("/operations")
async def operations(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    survey = await Survey.of(service, watching=True)
    return web.json_response(await observer.operations(service, survey))


@routes.get("/counters")
async def counters(request: web.Request) -> web.Response:
    return web.json_response(await observer.switch_reports(request.app[SERVICE]))


@routes.get("/links")
async def links(request: web.Request) -> web.Response:
    survey = await Survey.of(request.app[SERVICE])
    return web.json_response({"links": survey.links(), "drops": survey.drops()})


@routes.get("/status")
async def status(request: web.Request) -> web.Response:
    return web.json_response(await observer.status(request.app[SERVICE]))


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    body = exposition(service, await Survey.of(service))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})


@routes.get("/faults")
async def faults(request: web.Request) -> web.Response:
    return web.json_response(observer.faults(request.app[SERVICE]))


@routes.put("/faults")
@routes.put("/faults/{switch}")
@routes.patch("/faults")
@routes.patch("/faults/{switch}")
async def set_faults(request: web.Request) -> web.Response:
    """PUT replaces the faults, and PATCH changes those that it names."""
    service, name = request.app[SERVICE], request.match_info.get("switch")
    if name and name not in service.faults:
        raise web.HTTPNotFound(text=f"{name!r} is not one of {', '.join(service.faults)}")
    try:
        body = await asyncio.wait_for(request.read(), _READ_SECONDS)
    except TimeoutError, ConnectionError, web.RequestPayloadError:
        raise InputError("the body did not arrive whole") from None
    section = parse_document(body.decode("utf-8-sig", "replace"), FaultsSection, "the body").value
    wanted = {
        each: service.spec.check_faults(
            section.over(now if request.method == "PATCH" else NO_FAULTS)
        )
        for each, now in service.faults.items()
        if name in (None, each)
    }
    await service.set_faults(wanted)
    return web.json_response(observer.faults(service))


def _capture_limits(request: web.Request) -> Limits:
    defaults_and_limits = {"seconds": (10, 3600), "megabytes": (256, 4096), "raw": (0, 1)}
    if strangers := request.query.keys() - defaults_and_limits.keys():
        raise InputError(f"there is no option {min(strangers)!r}: use seconds, megabytes or raw")
    values = []
    for name, (default, most) in defaults_and_limits.items():
        try:
            values.append(float(request.query.get(name, default)))
        except ValueError:
            values.append(-1)
        if not 0 <= values[-1] <= most:
            raise InputError(f"{name} must be a number from 0 to {most}")
    return Limits(values[0], int(values[1] * 1e6), bool(values[2]))


@routes.get("/capture", allow_head=False)
async def capture(request: web.Request) -> web.StreamResponse:
    service, limits = request.app[SERVICE], _capture_limits(request)
    if not service.channels.keys() & service.spec.services:
        return _refusal(503, "frames are captured at switches, and none is connected")
    if request.app[CAPTURING].locked():
        return _refusal(409, "another capture is running")
    response = web.StreamResponse(
        headers={
            "Content-Type": "application/vnd.tcpdump.pcap",
            "Content-Disposition": 'attachment; filename="prism.pcap"',
        }
    )
    async with request.app[CAPTURING], aclosing(LiveCapture(service, limits).chunks()) as chunks:
        with suppress(ConnectionError, TimeoutError):
            await response.prepare(request)
            async for chunk in chunks:
                if request.transport is None:
                    break
                await asyncio.wait_for(response.write(chunk), _READ_SECONDS)
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


async def serve_manager(
    spec: ClusterSpec,
    listener: socket.socket,
    token: str | None,
    *,
    alone: bool = False,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Runs until it is cancelled. Unless it is `alone`, the switches are on this host."""
    prepare_for_many_members()
    host = listener.getsockname()[0]
    service = ManagerService(spec, "127.0.0.1" if host == EVERYWHERE and not alone else host)
    app = web.Application(middlewares=[guard], client_max_size=LONGEST_BODY)
    app[SERVICE], app[TOKEN], app[CAPTURING] = service, token or "", asyncio.Lock()
    app.add_routes(routes)
    app.on_response_prepare.append(_add_headers)
    # A request that is not HTTP is the client's fault, and aiohttp would log a traceback for it.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024).start()
        on_ready()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
        service.close()

"""A reservation service with no database. Start three instances, each with its own directory and address:

export PEERS=a:7444,b:7444,c:7444 SECRET=... DATA_DIR=data LISTEN=a:7444
uvicorn service:api --workers 2

The two patches beside this file are its next releases. Deploy each to one instance at a time, and run
`raftctl -d data app compact` before the last.
"""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Annotated

import box_office
from box_office import Order, Seat
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

import statemachine as sm


@contextlib.asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    """Open the replica in every worker. One of them holds it, and the other uses it and stands by to take over."""
    env = os.environ
    async with sm.AsyncReplica.start(
        env["DATA_DIR"], box_office.app, peers=env["PEERS"].split(","), secret=env["SECRET"], listen=env["LISTEN"]
    ) as api.state.replica:
        yield


api = FastAPI(lifespan=lifespan)
Replica = Annotated[sm.AsyncReplica, Depends(lambda: api.state.replica)]


@api.exception_handler(box_office.Taken)
@api.exception_handler(box_office.NotHeld)
async def refuse(_: Request, error: sm.Rejected) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=409)


@api.exception_handler(sm.Unavailable)
@api.exception_handler(sm.OutcomeUnknown)
async def ask_to_retry(_: Request, error: sm.Error) -> JSONResponse:
    return JSONResponse({"detail": "try again"}, status_code=503)


@api.post("/holds")
async def hold(order: Order, replica: Replica) -> None:
    await replica.call(box_office.hold, order)


@api.post("/confirmations")
async def confirm(order: Order, replica: Replica) -> None:
    await replica.call(box_office.confirm, order)


@api.post("/bookings")
async def book(order: Order, replica: Replica) -> None:
    await replica.call(box_office.book, order)


@api.get("/seats/{name}")
async def show_seat(name: str, replica: Replica) -> Seat:
    if (seat := await replica.query(box_office.find_seat, name)) is None:
        raise HTTPException(404, "that seat is free")
    return seat

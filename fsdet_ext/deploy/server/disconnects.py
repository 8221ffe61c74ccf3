"""Cancelling the work of a client that has disconnected."""

import asyncio
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect, Request


async def cancel_on_disconnect[Result](request: Request, work: Awaitable[Result]) -> Result:
    """Return the result of `work`, or raise ClientDisconnect. The body of `request` must have been read.

    Otherwise, clients that time out and retry would fill the queue with requests that nobody waits for.
    """
    work_task = asyncio.ensure_future(work)
    disconnect_task = asyncio.ensure_future(request.receive())  # the only message after the body
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not work_task.done():
            raise ClientDisconnect
        return work_task.result()
    finally:
        work_task.cancel()
        disconnect_task.cancel()

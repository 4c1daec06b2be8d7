"""A hand-written agent loop on the OpenAI SDK, plain and async."""

import asyncio
import functools

import store
from openai import AsyncOpenAI, OpenAI

OUT_OF_TURNS = "Out of turns."


@functools.cache
def client(kind=OpenAI):
    return kind(base_url=store.URL + "/v1")


def serve(task, turns=6):
    request = store.opening(task)
    for _ in range(turns):
        reply = client().chat.completions.create(**request)  # asks: plain
        message = reply.choices[0].message
        if not store.follow(request, message.model_dump(exclude_none=True)):
            return message.content
    return OUT_OF_TURNS


async def serve_async(task, turns=6):
    request = store.opening(task)
    for _ in range(turns):
        reply = await client(AsyncOpenAI).chat.completions.create(**request)  # asks: async
        message = reply.choices[0].message
        if not await asyncio.to_thread(
            store.follow, request, message.model_dump(exclude_none=True)
        ):
            return message.content
    return OUT_OF_TURNS

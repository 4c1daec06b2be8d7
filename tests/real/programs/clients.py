"""An agent loop on a bare HTTP client: clients.py LIBRARY."""

import asyncio
import sys

import store

ENDPOINT = store.URL + "/v1/chat/completions"


async def with_httpx(request):
    import httpx

    return httpx.post(ENDPOINT, json=request).json()  # asks: httpx


async def with_requests(request):
    import requests

    return requests.post(ENDPOINT, json=request).json()  # asks: requests


async def with_aiohttp(request):
    import aiohttp

    async with aiohttp.ClientSession() as session:
        reply = await session.post(ENDPOINT, json=request)  # asks: aiohttp
        return await reply.json()


async def main():
    post = {"httpx": with_httpx, "requests": with_requests, "aiohttp": with_aiohttp}[sys.argv[1]]
    request = store.opening(store.TASK)
    while True:
        message = (await post(request))["choices"][0]["message"]
        if not store.follow(request, message):
            return message["content"]


print(asyncio.run(main()))

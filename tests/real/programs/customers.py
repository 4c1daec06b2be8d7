"""Serves 20 customers, a few at a time: customers.py TASKS HOW."""

import asyncio
import functools
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import desk

ORDERS = range(7301, 7321)
TASKS = {
    "refunds": [f"Refund order {order}" for order in ORDERS],
    "same": ["Refund order 7310" for _ in ORDERS],
    "questions": [f"How long do I have to return order {order}?" for order in ORDERS],
}
AT_ONCE = 4
# So many that a guard, and not the limit, ends a loop.
TURNS = 500
serve = functools.partial(desk.serve, turns=TURNS)


def in_turn(tasks):
    return map(serve, tasks)


def threads(tasks):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(serve, tasks))


def processes(tasks):
    with multiprocessing.Pool(AT_ONCE) as pool:
        return pool.map(serve, tasks, chunksize=1)


def coroutines(tasks):
    async def one(task, seats):
        async with seats:
            return await desk.serve_async(task, TURNS)

    async def everyone():
        seats = asyncio.Semaphore(AT_ONCE)
        return await asyncio.gather(*(one(task, seats) for task in tasks))

    return asyncio.run(everyone())


WAYS = {"in-turn": in_turn, "threads": threads, "processes": processes, "asyncio": coroutines}

if __name__ == "__main__":
    for answer in WAYS[sys.argv[2]](TASKS[sys.argv[1]]):
        print(answer, flush=True)

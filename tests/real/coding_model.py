"""A model that plays a list of moves to a coding agent, in the agent's own wire format.

A move is {"run": a shell command} or {"say": an answer}. Past the last one the model says nothing.
"""

import json

from scripted_model import sse


def anthropic(move, ident, request):
    body = {"id": f"msg_{ident}", "type": "message", "role": "assistant", "content": []}
    body |= {"model": request["model"], "usage": {"input_tokens": 900, "output_tokens": 1}}
    if "run" in move:
        block = {"type": "tool_use", "id": f"toolu_{ident}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": move["run"]})}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": move["say"]}
    stop = {"stop_reason": "tool_use" if "run" in move else "end_turn"}
    return sse(
        [
            {"type": "message_start", "message": body},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 20}},
            {"type": "message_stop"},
        ]
    )


def responses(move, ident, _):
    """Codex's code mode: the one tool takes a script, and the script calls the shell."""
    if "run" in move:
        script = f"text(await tools.exec_command({json.dumps({'cmd': move['run']})}));"
        item = {"type": "custom_tool_call", "id": f"ctc_{ident}", "call_id": f"call_{ident}"}
        item |= {"name": "exec", "input": script}
    else:
        item = {"type": "message", "id": f"msg_{ident}", "role": "assistant"}
        item |= {"phase": "final_answer", "content": [{"type": "output_text", "text": move["say"]}]}
    body = {"id": f"resp_{ident}"}
    usage = {"input_tokens": 900, "output_tokens": 20, "total_tokens": 920}
    done = {"type": "response.output_item.done", "output_index": 0, "item": item}
    return sse(
        [
            {"type": "response.created", "response": body},
            *([done] if any(move.values()) else []),
            {"type": "response.completed", "response": body | {"usage": usage}},
        ]
    )


def gemini(move, ident, _):
    if "run" in move:
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": move["run"]}}}
    else:
        part = {"text": move["say"]}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 900, "candidatesTokenCount": 20, "totalTokenCount": 920}
    return sse([{"responseId": ident, "candidates": [candidate], "usageMetadata": usage}])


APIS = {"/messages": anthropic, "/responses": responses, ":streamGenerateContent": gemini}


def playing(moves, heard):
    """An `answer` for `serving`. Each request for a move is added to `heard`, as JSON."""

    def answer(path, request):
        for ending, api in APIS.items():
            if path.partition("?")[0].endswith(ending) and request:
                turn = len(heard)
                heard.append(json.dumps(request))
                move = moves[turn] if turn < len(moves) else {"say": ""}
                return 200, *api(move, f"{turn:04}", request)
        return 404, {}, {"error": {"message": f"The script has nothing for {path}"}}

    return answer

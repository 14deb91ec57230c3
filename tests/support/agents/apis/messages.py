"""Anthropic's Messages API, with Claude Code's tools."""

import json
from typing import Any

from tests.support.agents.script import Call, Finish, Read, Run, ToolStep, Write


def serves(path: str) -> bool:
    return path.endswith("/v1/messages")


def is_aside(body: dict[str, Any]) -> bool:
    return "format" in body.get("output_config", {})


def offered_tools(body: dict[str, Any]) -> list[str]:
    return [tool["name"] for tool in body.get("tools", [])]


def tool_results(body: dict[str, Any]) -> list[str]:
    blocks = [b for m in body["messages"] if isinstance(m["content"], list) for b in m["content"]]
    return [_text(block.get("content", "")) for block in blocks if block["type"] == "tool_result"]


def events(step: ToolStep | Finish, number: int, body: dict[str, Any]) -> list[dict[str, Any]]:
    if isinstance(step, Finish):
        block, stop = {"type": "text", "text": ""}, "end_turn"
        delta = {"type": "text_delta", "text": step.text}
    else:
        name, arguments = _call(step)
        block, stop = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": body["model"]}
    return [
        {"type": "message_start", "message": {**message, "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def _call(step: ToolStep) -> tuple[str, dict[str, Any]]:
    match step:
        case Read(path):
            return "Read", {"file_path": str(path)}
        case Run(command):
            return "Bash", {"command": command}
        case Write(path, text):
            return "Write", {"file_path": str(path), "content": text}
        case Call(tool, arguments, server):
            return f"mcp__{server}__{tool}" if server else tool, dict(arguments)


def _text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)

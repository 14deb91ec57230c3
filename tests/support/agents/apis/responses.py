"""OpenAI's Responses API, with Codex's tools."""

import json
import re
import shlex
from typing import Any

from tests.support.agents.script import Call, Finish, Read, Run, ToolStep, Write


def serves(path: str) -> bool:
    return path.endswith("/responses")


def is_aside(body: dict[str, Any]) -> bool:
    return "format" in (body.get("text") or {})


def offered_tools(body: dict[str, Any]) -> list[str]:
    """A tool in a namespace is `namespace.name`; one that the provider runs is named by its type.

    One that is reached through the JavaScript tool, and listed in its description, is `exec.name`.
    """
    names = []
    in_input = [tool for item in body["input"] for tool in item.get("tools", [])]
    for tool in [*(body.get("tools") or []), *in_input]:
        if tool["type"] == "namespace":
            names += [f"{tool['name']}.{member['name']}" for member in tool["tools"]]
            scripting = "".join(member["description"] for member in tool["tools"] if member["name"] == "exec")
            names += [f"exec.{name}" for name in re.findall(r"^### `(\w+)`", scripting, re.MULTILINE)]
        else:
            names.append(tool.get("name", tool["type"]))
    return names


def tool_results(body: dict[str, Any]) -> list[str]:
    return [_text(item["output"]) for item in body["input"] if item.get("type", "").endswith("_call_output")]


def events(step: ToolStep | Finish, number: int, body: dict[str, Any]) -> list[dict[str, Any]]:
    if isinstance(step, Finish):
        content = [{"type": "output_text", "text": step.text}]
        item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content}
    else:
        item = {**_call(step, offered_tools(body)), "call_id": f"call_{number}"}
    response = {"id": f"resp_{number}"}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {**response, "usage": usage}},
    ]


def _call(step: ToolStep, offered: list[str]) -> dict[str, Any]:
    """Newer models are offered one tool that runs JavaScript, and reach the others through it."""
    server, tool, argument = _invocation(step)
    if "functions.exec" in offered and f"functions.{tool}" not in offered:
        name = f"mcp__{server}__{tool}".replace("-", "_") if server else tool
        source = f"text(await tools.{name}({json.dumps(argument)}))"
        return {"type": "custom_tool_call", "name": "exec", "input": source}
    if isinstance(argument, str):
        return {"type": "custom_tool_call", "name": tool, "input": argument}
    call = {"type": "function_call", "name": tool, "arguments": json.dumps(argument)}
    return {**call, "namespace": f"mcp__{server}"} if server else call


def _invocation(step: ToolStep) -> tuple[str | None, str, str | dict[str, Any]]:
    match step:
        case Read(path):
            return _invocation(Run(f"cat {shlex.quote(str(path))}"))
        case Run(command):
            return None, "exec_command", {"cmd": command, "yield_time_ms": 25_000}
        case Write(path, text):
            lines = "".join(f"+{line}\n" for line in text.splitlines())
            return None, "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n"
        case Call(tool, arguments, server):
            return server, tool, dict(arguments)


def _text(output: str | list[dict[str, Any]]) -> str:
    return output if isinstance(output, str) else "\n".join(part.get("text", "") for part in output)

"""Google's generateContent API, with Gemini CLI's tools."""

import json
from typing import Any

from tests.support.agents.script import Call, Finish, Read, Run, ToolStep, Write


def serves(path: str) -> bool:
    return path.endswith(":streamGenerateContent")


def is_aside(body: dict[str, Any]) -> bool:
    return "responseMimeType" in body.get("generationConfig", {})


def offered_tools(body: dict[str, Any]) -> list[str]:
    """A tool that the provider runs is named by its key, such as `googleSearch`."""
    names = []
    for group in body.get("tools", []):
        names += [function["name"] for function in group.get("functionDeclarations", [])]
        names += [key for key in group if key != "functionDeclarations"]
    return names


def tool_results(body: dict[str, Any]) -> list[str]:
    parts = [part for content in body["contents"] for part in content["parts"]]
    responses = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
    return [response.get("output") or json.dumps(response) for response in responses]


def events(step: ToolStep | Finish, number: int, body: dict[str, Any]) -> list[dict[str, Any]]:
    if isinstance(step, Finish):
        part: dict[str, Any] = {"text": step.text}
    else:
        name, arguments = _call(step)
        part = {"functionCall": {"id": f"call_{number}", "name": name, "args": arguments}}
    candidate = {"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
    return [{"candidates": [candidate], "usageMetadata": usage}]


def _call(step: ToolStep) -> tuple[str, dict[str, Any]]:
    match step:
        case Read(path):
            return "read_file", {"file_path": str(path)}
        case Run(command):
            return "run_shell_command", {"command": command}
        case Write(path, text):
            return "write_file", {"file_path": str(path), "content": text}
        case Call(tool, arguments, server):
            return f"mcp_{server}_{tool}" if server else tool, dict(arguments)

"""The coding agents whose users can change settings, but not the requests that are sent."""

AGENT_TITLES = {"claude-code": "Claude Code", "codex": "Codex", "pi": "pi"}

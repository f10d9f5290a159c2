"""The lines that put replayed settings into effect in each agent."""

from lanescope_collector.analysis.whatif.from_settings import AgentSettings

# Claude Code's variable sets a window, and it compacts this far short of one: at 967,000 of a million.
CLAUDE_COMPACTION_MARGIN = 33_000
CLAUDE_WINDOWS = range(100_000, 1_000_001)
CLAUDE_MAX_BASH_CHARACTERS = 150_000
CHARACTERS_PER_TOKEN = 4
PLACES = {
    "claude-code": "in your shell's profile",
    "codex": "at the top of ~/.codex/config.toml",
    "pi": "in your shell's profile",
}


def lines_for(service: str, settings: AgentSettings) -> list[str]:
    """Return the lines to paste. A setting that the agent lacks, or whose value it would not take, has none."""
    if service == "claude-code":
        return [f"export {assignment}" for assignment in _claude_code(settings)]
    if service == "codex":
        return _codex(settings)
    if service == "pi" and settings.cache_lifetime:
        return [
            "unset PI_CACHE_RETENTION"
            if settings.cache_lifetime == "5m"
            else "export PI_CACHE_RETENTION=long"
        ]
    return []


def _claude_code(settings: AgentSettings) -> list[str]:
    assignments = []
    window = (settings.compact_at or 0) + CLAUDE_COMPACTION_MARGIN
    if window in CLAUDE_WINDOWS:
        assignments.append(f"CLAUDE_CODE_AUTO_COMPACT_WINDOW={window}")
    if settings.cache_lifetime == settings.subagent_cache_lifetime == "5m":
        assignments.append("FORCE_PROMPT_CACHING_5M=1")
    elif settings.cache_lifetime == settings.subagent_cache_lifetime == "1h":
        assignments.append("ENABLE_PROMPT_CACHING_1H=1")
    else:
        if settings.cache_lifetime in ("5m", "1h"):
            assignments.append(f"CLAUDE_CODE_PROMPT_CACHE_TTL={settings.cache_lifetime}")
        if settings.subagent_cache_lifetime in ("5m", "1h"):
            assignments.append(f"CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL={settings.subagent_cache_lifetime}")
    if tokens := settings.max_result_tokens:
        characters = min(CHARACTERS_PER_TOKEN * tokens, CLAUDE_MAX_BASH_CHARACTERS)
        assignments.append(
            f"BASH_MAX_OUTPUT_LENGTH={characters} MAX_MCP_OUTPUT_TOKENS={tokens} "
            f"CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS={tokens}"
        )
    return assignments


def _codex(settings: AgentSettings) -> list[str]:
    lines = []
    if settings.compact_at:
        lines.append(f"model_auto_compact_token_limit = {settings.compact_at}")
    if settings.max_result_tokens:
        lines.append(f"tool_output_token_limit = {settings.max_result_tokens}")
    return lines


def how_to_apply(service: str, settings: AgentSettings) -> str | None:
    """Return a sentence that says what to paste where, or None if the agent has no such setting."""
    lines = lines_for(service, settings)
    if not lines:
        return None
    sentence = f"Put {' and '.join(f'`{line}`' for line in lines)} {PLACES[service]}."
    if any("COMPACT_WINDOW" in line for line in lines):
        sentence += f" Claude Code compacts about {CLAUDE_COMPACTION_MARGIN:,} tokens short of that window."
    return sentence

"""The colours of lanes, here and in Grafana, and of the kinds of item."""

# The Okabe-Ito palette, which stays distinct under the common kinds of colour blindness, on light and dark.
LANE_COLOURS = {
    "instructions": "#0072B2",
    "demonstrations": "#56B4E9",
    "conversation": "#009E73",
    "evidence": "#E69F00",
    "memory": "#CC79A7",
    "tools": "#D55E00",
}
# Charts stack the kinds in this order. Unseen input is grey, because its content is not known.
KIND_COLOURS = {
    "unseen": "#9AA3B2",
    "tool_schema": "#7A5195",
    "system": "#0072B2",
    "compaction": "#8C6D31",
    "user": "#009E73",
    "assistant": "#56B4E9",
    "thinking": "#CC79A7",
    "tool_call": "#E69F00",
    "tool_result": "#D55E00",
    "media": "#B5BD00",
    "other": "#4C9A9A",
    "output": "#6D63F0",
}

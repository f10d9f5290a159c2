"""Each lane's colour, here and in Grafana."""

# The Okabe-Ito palette, which stays distinct under the common kinds of colour blindness, on light and dark.
LANE_COLOURS = {
    "instructions": "#0072B2",
    "demonstrations": "#56B4E9",
    "conversation": "#009E73",
    "evidence": "#E69F00",
    "memory": "#CC79A7",
    "tools": "#D55E00",
}

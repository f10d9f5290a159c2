"""Defines each figure that the dashboard shows."""

from typing import Literal

from msgspec import Struct

# The directions in which a figure can improve.
HIGHER = 1
LOWER = -1
NEITHER = 0


class Figure(Struct, frozen=True, kw_only=True):
    """A figure is the sum of one column of a table, or the ratio of two such sums."""

    label: str
    # The help text that users see.
    definition: str
    # "error" is a number of tokens with a sign.
    unit: Literal["share", "tokens", "error", "usd"]
    better: int = NEITHER
    # The name of a series of `Traffic`, or "exact_calls" for the calls whose prediction was not an estimate.
    table: str
    numerator: str
    denominator: str | None = None
    # The column that counts the calls for which the figure is known.
    coverage_column: str | None = None
    # The subset that lists the requests behind a point of the figure's chart. `{}` stands for the point's lane.
    subset: str
    # The column that counts the requests in that subset.
    subset_size_column: str


FIGURES = {
    "starved": Figure(
        label="Starved requests",
        definition="The share of requests in which a lane was starved: it dropped a candidate for lack of room, and "
        "kept less than half of the tokens that it was offered.",
        unit="share",
        better=LOWER,
        table="requests",
        numerator="starved",
        denominator="requests",
        subset="any_starved",
        subset_size_column="starved",
    ),
    "failed": Figure(
        label="Failed allocations",
        definition="The share of requests whose allocation failed, for example because a required item did not fit.",
        unit="share",
        better=LOWER,
        table="requests",
        numerator="failed",
        denominator="requests",
        subset="failed",
        subset_size_column="failed",
    ),
    "stranded": Figure(
        label="Stranded tokens per request",
        definition="The mean number of tokens per request that lane limits dropped although the window had room for them.",
        unit="tokens",
        better=LOWER,
        table="requests",
        numerator="stranded_tokens",
        denominator="requests",
        subset="all",
        subset_size_column="requests",
    ),
    "lane_starved": Figure(
        label="Starved",
        definition="Of the requests that used a lane, the share in which that lane was starved.",
        unit="share",
        better=LOWER,
        table="lanes",
        numerator="starved",
        denominator="requests",
        subset="starved:{}",
        subset_size_column="starved",
    ),
    "token_error": Figure(
        label="Mean token error",
        definition="The mean of (provider's input count − predicted count). A positive error uses up the safety "
        "reserve. Estimated counts are left out, unless there are no others.",
        unit="error",
        table="exact_calls",
        numerator="error_tokens",
        denominator="error_calls",
        coverage_column="error_calls",
        subset="measured",
        subset_size_column="error_calls",
    ),
    "token_hit_rate": Figure(
        label="Token hit rate",
        definition="The share of input tokens that were read from the cache, over the calls that report cache reads.",
        unit="share",
        better=HIGHER,
        table="calls",
        numerator="cache_read_tokens",
        denominator="cacheable_tokens",
        coverage_column="cache_calls",
        subset="cache_known",
        subset_size_column="cache_calls",
    ),
    "prefix_hit_rate": Figure(
        label="Prefix hit rate",
        definition="The share of the stable prefix's tokens that the provider read from its cache.",
        unit="share",
        better=HIGHER,
        table="calls",
        numerator="prefix_hit_tokens",
        denominator="prefix_tokens",
        coverage_column="prefix_calls",
        subset="prefix_known",
        subset_size_column="prefix_calls",
    ),
    "actual": Figure(
        label="Read from the cache",
        definition="The share of input tokens that were read from the cache, over the calls whose items are known.",
        unit="share",
        better=HIGHER,
        table="cache",
        numerator="cache_read_tokens",
        denominator="input_tokens",
        coverage_column="calls",
        subset="compared",
        subset_size_column="calls",
    ),
    "reusable": Figure(
        label="Reusable",
        definition="Reusable input repeats the start of an earlier call, so a perfect cache would have served it. It"
        " is shown as a share of all input tokens.",
        unit="share",
        better=HIGHER,
        table="cache",
        numerator="reusable_tokens",
        denominator="input_tokens",
        coverage_column="calls",
        subset="compared",
        subset_size_column="calls",
    ),
    "lost_usd": Figure(
        label="Lost to misses",
        definition="The extra cost of tokens that repeated an earlier call but were not read from the cache, "
        "compared with their cached price. Models without a price are left out.",
        unit="usd",
        better=LOWER,
        table="cache",
        numerator="lost_usd",
        subset="compared",
        subset_size_column="calls",
    ),
    "savings": Figure(
        label="Saved by the cache",
        definition="The money that cache reads saved, minus the extra cost of cache writes, at list prices.",
        unit="usd",
        better=HIGHER,
        table="calls",
        numerator="savings_usd",
        coverage_column="priced_calls",
        subset="calls",
        subset_size_column="calls",
    ),
    "cost": Figure(
        label="Cost",
        definition="The cost of input and output, at list prices or the prices in models.toml.",
        unit="usd",
        better=LOWER,
        table="calls",
        numerator="cost_usd",
        coverage_column="priced_calls",
        subset="calls",
        subset_size_column="calls",
    ),
    "input": Figure(
        label="Mean input",
        definition="The mean number of input tokens per call, as the provider counted them.",
        unit="tokens",
        table="calls",
        numerator="input_tokens",
        denominator="counted_calls",
        coverage_column="counted_calls",
        subset="counted",
        subset_size_column="counted_calls",
    ),
    "overflows": Figure(
        label="Refused as too long",
        definition="The share of calls that the provider refused because the prompt was too long.",
        unit="share",
        better=LOWER,
        table="calls",
        numerator="overflows",
        denominator="calls",
        subset="too_long",
        subset_size_column="overflows",
    ),
    "priced": Figure(
        label="With a known cost",
        definition="The share of calls that have both reported usage and a known price.",
        unit="share",
        better=HIGHER,
        table="calls",
        numerator="priced_calls",
        denominator="calls",
        subset="calls",
        subset_size_column="calls",
    ),
    "agreement": Figure(
        label="Cache reads predicted",
        definition="The share of calls for which lanescope's cache model predicted the tokens read from the cache to"
        " within 2% of the call's input.",
        unit="share",
        table="cache",
        numerator="close_calls",
        denominator="modelled_calls",
        subset="compared",
        subset_size_column="calls",
    ),
    "refused": Figure(
        label="Holds refused",
        definition="The share of budget holds that were refused because the balance was too low. A hold sets aside "
        "budget before a call.",
        unit="share",
        better=LOWER,
        table="spend",
        numerator="refused",
        denominator="holds",
        subset="any_refused",
        subset_size_column="refused",
    ),
    "overshot": Figure(
        label="Holds overshot",
        definition="The share of budget holds for which the call cost more than was held.",
        unit="share",
        better=LOWER,
        table="spend",
        numerator="overshoots",
        denominator="holds",
        subset="overshot",
        subset_size_column="overshoots",
    ),
    "output_use": Figure(
        label="Output reserve use",
        definition="The mean of output tokens / output cap.",
        unit="share",
        table="calls",
        numerator="output_use",
        denominator="output_calls",
        coverage_column="output_calls",
        subset="output_known",
        subset_size_column="output_calls",
    ),
    "output_out": Figure(
        label="Output reserve ran out",
        definition="The share of calls whose answer was cut off at the output cap.",
        unit="share",
        better=LOWER,
        table="calls",
        numerator="output_out",
        denominator="output_calls",
        coverage_column="output_calls",
        subset="output_out",
        subset_size_column="output_out",
    ),
    "protocol_use": Figure(
        label="Protocol reserve use",
        definition="The mean of (provider input − selected tokens) / protocol reserve.",
        unit="share",
        table="calls",
        numerator="protocol_use",
        denominator="protocol_calls",
        coverage_column="protocol_calls",
        subset="protocol_known",
        subset_size_column="protocol_calls",
    ),
    "protocol_out": Figure(
        label="Protocol reserve ran out",
        definition="The share of calls in which the provider counted more input than predicted.",
        unit="share",
        better=LOWER,
        table="calls",
        numerator="protocol_out",
        denominator="error_calls",
        coverage_column="error_calls",
        subset="protocol_out",
        subset_size_column="protocol_out",
    ),
    "safety_use": Figure(
        label="Safety reserve use",
        definition="The mean of max(0, token error) / safety reserve.",
        unit="share",
        table="calls",
        numerator="safety_use",
        denominator="safety_calls",
        coverage_column="safety_calls",
        subset="safety_known",
        subset_size_column="safety_calls",
    ),
    "safety_out": Figure(
        label="Safety reserve ran out",
        definition="The share of calls in which the token error exceeded the safety reserve, or the provider refused"
        " the prompt as too long.",
        unit="share",
        better=LOWER,
        table="calls",
        numerator="safety_out",
        denominator="allocated",
        coverage_column="allocated",
        subset="safety_out",
        subset_size_column="safety_out",
    ),
}

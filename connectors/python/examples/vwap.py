"""Replays a morning of trades into a data frame, and plots one symbol's volume-weighted average price.

Each trade has the properties `sym`, `px` and `qty`. With `--invent 20000`, this first posts that many of its own.
"""

import argparse
import json
import random
from datetime import datetime
from decimal import Decimal

import pandas
from matplotlib.figure import Figure

import tickspool


def invent(client: tickspool.Client, feed: str, count: int) -> None:
    prices = {"VOD.L": Decimal("101.25"), "BP.L": Decimal("472.10"), "AZN.L": Decimal("10450.00")}
    for number in range(count):
        symbol = list(prices)[number % len(prices)]
        prices[symbol] += Decimal(random.randint(-2, 2)) / 100
        client.send(
            feed, b"trade", properties={"sym": symbol, "px": prices[symbol], "qty": random.randint(1, 50) * 100}
        )


def time_of(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="127.0.0.1:30114")
    parser.add_argument("--feed", default="bmq://local.feed/trades")
    parser.add_argument("--symbol", default="VOD.L")
    parser.add_argument("--start", type=time_of, help="such as 2026-03-02T08:00; by default the oldest that is kept")
    parser.add_argument("--until", type=time_of, help="such as 2026-03-02T12:00; by default now")
    parser.add_argument("--invent", type=int, default=0, metavar="N", help="first post this many made-up trades")
    arguments = parser.parse_args()

    with tickspool.connect(arguments.broker) as client:
        invent(client, arguments.feed, arguments.invent)
        morning = client.replay(
            arguments.feed,
            start=arguments.start or "oldest",
            until=arguments.until or "now",
            subscription=f"sym == {json.dumps(arguments.symbol, ensure_ascii=False)}",
        )
    if len(morning) == 0:
        parser.exit(1, f"{arguments.feed} has no trade of {arguments.symbol} in that range\n")

    trades = pandas.DataFrame.from_arrow(morning).set_index("arrival")
    # The prices are Decimals, so these sums are exact.
    vwap = (trades.px * trades.qty).cumsum() / trades.qty.cumsum()
    print(f"{len(trades)} trades of {arguments.symbol}, at a VWAP of {vwap.iloc[-1]:.4f}; the plot is in vwap.svg")

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(trades.px.astype(float), color="silver", linewidth=0.7, label="trades")
    axes.plot(vwap.astype(float), label="VWAP")
    axes.set_title(arguments.symbol, parse_math=False)
    axes.set(xlabel="arrival (UTC)", ylabel="price")
    axes.legend()
    figure.savefig("vwap.svg")


if __name__ == "__main__":
    main()

"""Media mix and lifetime value models of pymc-marketing, on simulated data."""

import numpy as np
import pandas as pd

CHANNELS = ["television", "paid_search", "social_media"]


def simulate_weekly_sales(rng, week_count=130, channels=CHANNELS):
    spend = rng.gamma(2, 50, (week_count, len(channels))) * (
        rng.random((week_count, len(channels))) < 0.8
    )
    adstock = pd.DataFrame(spend).ewm(alpha=0.6).mean().to_numpy()
    price = rng.normal(size=week_count)
    season = 60 * np.sin(2 * np.pi * np.arange(week_count) / 52)
    lift = np.tanh(adstock / 120) @ np.linspace(500, 250, len(channels))
    dates = pd.date_range("2022-01-03", periods=week_count, freq="W-MON")
    x = pd.DataFrame(spend, columns=channels).assign(date=dates, price=price)
    return x, pd.Series(1000 + lift - 40 * price + season + rng.normal(0, 60, week_count), name="y")


def build_media_mix(x, y, **options):
    from pymc_marketing.mmm import GeometricAdstock, LogisticSaturation
    from pymc_marketing.mmm.multidimensional import MMM

    mmm = MMM(
        date_column="date",
        channel_columns=[column for column in x if column not in ("date", "price")],
        control_columns=["price"],
        target_column="y",
        adstock=GeometricAdstock(l_max=6),
        saturation=LogisticSaturation(),
        yearly_seasonality=2,
        **options,
    )
    mmm.build_model(x, y)
    mmm.add_original_scale_contribution_variable(["channel_contribution"])
    return mmm


def compute_return_on_spend(channel_contribution_original_scale, channel_data):
    return channel_contribution_original_scale.sum("date") / channel_data.sum("date")


def simulate_customers(rng, customer_count):
    """Simulate purchases (BG/NBD model) and their values (gamma-gamma), with time in weeks."""
    age = rng.uniform(20, 80, customer_count)
    rate = rng.gamma(0.8, 1 / 6, customer_count)
    times = np.cumsum(rng.exponential(size=(customer_count, 60)), axis=1) / rate[:, None]
    max_purchases = rng.geometric(rng.beta(1.5, 6, customer_count).clip(1e-6))
    frequency = np.minimum((times < age[:, None]).sum(axis=1), max_purchases)
    purchase_count = np.maximum(frequency, 1)
    return pd.DataFrame(
        {
            "customer_id": range(customer_count),
            "frequency": frequency,
            "recency": np.where(frequency, times[range(customer_count), purchase_count - 1], 0),
            "T": age,
            "monetary_value": rng.gamma(
                6 * purchase_count, 1 / purchase_count / rng.gamma(4, 1 / 15, customer_count)
            ),
        }
    )

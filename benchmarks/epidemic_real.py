"""Real series: `python -m benchmarks.epidemic_real [published] [convergence] [nowcasts]`"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.harness import data_file
from popest_jax import Result, epidemic
from popest_jax.cli.common import use_compilation_cache
from popest_jax.results import describe
from popest_jax.results.text import render_table

PLAIN = {"noise": "multinomial", "calibration": False}
PAPER = {"fix": {"gamma": 1 / 6}, "prior": {"beta": "Gamma(0.2, 0.2)", "rho": "Uniform(0, 1)"}, **PLAIN}
SERIES = {
    **{
        name: {}
        for name in ("plague_eyam_1666", "flu_baltimore_1918", "h1n1_wsu_2009", "sars_hong_kong_2003")
    },
    **{
        name: {}
        for name in ("smallpox_abakaliki_1967", "measles_hagelloch_1861_linelist", "ebola_kikwit_1995")
    },
    **{
        name: {}
        for name in ("covid_italy", "covid_england", "ebola_sierra_leone_2014", "mers_korea_2015_linelist")
    },
    **{name: {"gaps": "unreported"} for name in ("zika_girardot_2015", "zika_san_andres_2015")},
    **{name: {"by": "wave"} for name in ("ebola_drc_2018", "ebola_drc_2018_linelist")},
    **{name: {"by": "region"} for name in ("covid_china_53_cities", "covid_china_53_cities_smoothed")},
    "covid_europe_2020": {"by": "country"},
    "hub_cases": {"by": "location"},
    "flusight_2022_23": {"by": "location_name", "cases_column": "value_inc"},
    "sars_canada_2003": {"cases_column": "cases_healthcare", "imported_column": "cases_travel"},
    "flu_boarding_school_1978": {"cases_column": "in_bed", "prevalence": True},
}


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(data_file(f"epidemic/{name}.csv"))


def published() -> Iterator[pd.DataFrame]:
    cities, authors = read("covid_china_53_cities_smoothed"), read("published_covid").set_index("region")
    found = epidemic.fit(cities, by="region", **PAPER).summary().xs("R0", level="quantity")["mean"]
    gaps = 100 * (found / authors["R0_mean_sir"] - 1).abs()
    yield pd.DataFrame(
        {"cities": [gaps.count()], "median_gap_percent": gaps.median(), "largest_gap_percent": gaps.max()}
    )
    options = PAPER | {
        "prior": PAPER["prior"] | {"nu": "Gamma(0.2, 0.2)"},
        "min_r0": 1,
        "model": ["sir", "frailty"],
    }
    rows = []
    for city, fit in epidemic.fit(
        cities[cities["region"].isin(["Yichang", "Taizhou", "Xiaogan", "Harbin"])], by="region", **options
    ).groups.items():
        factors, frailty = fit.tables["comparison"]["bayes_factor"], fit.fitted.models["frailty"].estimates
        ours = {
            "sir_over_frailty": factors["sir"] / factors["frailty"],
            "R0": frailty["R0"].mean,
            "nu": frailty["nu"].mean,
        }
        theirs = authors.loc[city, ["bayes_factor_sir_over_frailty", "R0_mean_frailty", "nu_mean"]]
        rows.append(
            {
                "city": city,
                **ours,
                **{f"published_{name}": value for name, value in zip(ours, theirs, strict=True)},
            }
        )
    yield pd.DataFrame(rows)
    times, counts = read("ebola_drc_2018_linelist"), read("ebola_drc_2018")
    rows = []
    for wave, gamma in ((2, 0.178), (3, 0.214)):
        cases, days = times[times["wave"] == wave], counts[counts["wave"] == wave]
        fits = {
            "onsets and removals, plain": epidemic.fit(cases, **PLAIN),
            "onsets and removals": epidemic.fit(cases),
            "counts, published gamma": epidemic.fit(days, fix={"gamma": gamma}, transmission="constant"),
            "counts alone": epidemic.fit(days, transmission="constant"),
        }
        for label, fit in fits.items():
            rates = {name: fit.estimates[name].estimate for name in ("beta", "gamma")}
            rows.append({"wave": wave, "data": label, **rates, "R0": describe(fit.estimates["R0"], 0.95)})
    yield pd.DataFrame(rows)


def _mixing(name: str, result: Result) -> dict[str, object]:
    fits = [fit for fit in result.groups.values() if isinstance(fit, Result)] if result.groups else [result]
    return {
        "series": name,
        "converged": len(fits),
        "failed": len(result.failures),
        "smallest_ess": result.summary()["ess"].min(),
        "most_rounds": max(fit.details["sampler"]["rounds"] for fit in fits),
        "misfit": sum(fit.details["misfit"] for fit in fits),
        "prior_decides_R0": sum("R0" in fit.details["decided_by_prior"] for fit in fits),
    }


def convergence() -> Iterator[pd.DataFrame]:
    yield pd.DataFrame(
        [_mixing(name, epidemic.fit(read(name), **options)) for name, options in SERIES.items()]
    )


def nowcasts() -> Iterator[pd.DataFrame]:
    """The last seven days' onsets, as nowcast and as they came to be."""
    dates = {
        "ebola_sierra_leone_2014": pd.date_range("2014-07-14", periods=24, freq="10D"),
        # The file ends on 16 June, too soon to tell what later dates came to.
        "mers_korea_2015_linelist": pd.date_range("2015-05-30", periods=5, freq="2D"),
    }
    for name, days in dates.items():
        table, rows = read(name), []
        for day in days:
            recent = pd.to_datetime(table["onset"]).between(day - pd.Timedelta(days=6), day)
            truth = (recent * table.get("cases", 1)).sum()
            draws = epidemic.fit(table, as_of=day, forecast=0).fitted.nowcasts[:, -7:].sum(1)
            lower, median, upper = np.quantile(draws, [0.025, 0.5, 0.975])
            rows.append([median / truth, lower <= truth <= upper])
        ratios, covered = np.transpose(rows)
        spread = dict(zip(("least", "median", "most"), np.quantile(ratios, [0, 0.5, 1]), strict=True))
        yield pd.DataFrame([{"series": name, "dates": len(days), "covered": covered.sum(), **spread}])


if __name__ == "__main__":
    use_compilation_cache()
    for job in (published, convergence, nowcasts):
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            for table in job():
                print(f"{job.__name__}\n{render_table(table)}\n", flush=True)

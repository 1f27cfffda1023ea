from popest_jax.cli import run

run()

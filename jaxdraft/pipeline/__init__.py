"""`jaxdraft run` and `jaxdraft plan`: a whole job, in stages."""

import jaxdraft.jobs  # noqa: F401  (it sets the process up before JAX loads)

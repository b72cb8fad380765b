"""`jaxdraft run` and `jaxdraft plan`: a whole job, in stages."""

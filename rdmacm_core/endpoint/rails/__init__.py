"""One connection over several paths: a layer above connections that have one rail each."""

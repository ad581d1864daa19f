"""Stands for `cumm` in a spawned process, and replaces itself."""

_SPARSECONV_SHIM = True

if __name__ == "cumm":
    from sparseconv.spconv import install

    install()

"""Stands for `spconv` in a spawned process, and replaces itself."""

_SPARSECONV_SHIM = True

if __name__ == "spconv":
    from sparseconv.spconv import install

    install()

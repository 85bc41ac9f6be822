"""Controllers: Python that steers a request while it runs. The shipped ones are in `omni.controllers`."""

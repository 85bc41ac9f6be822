"""The Open Inference Protocol (KServe v2), over HTTP and gRPC, as a translation of the one event stream."""

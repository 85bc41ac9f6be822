"""The front: it admits requests, sends them through the stages, and turns chunks into events."""

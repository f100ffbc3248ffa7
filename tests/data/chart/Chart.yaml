apiVersion: v2
name: theirs
version: 1.0.0
description: A Triton that a team already has. Only the tests use it.

"""What a token allows."""

from enum import StrEnum

# Set on each request that the server lets in, over any that the client sent. Routes and pages read it.
ROLE_HEADER = "x-taillens-role"


class Role(StrEnum):
    FULL = "full"
    READ = "read"
    SEND = "send"  # telemetry and deploy markers

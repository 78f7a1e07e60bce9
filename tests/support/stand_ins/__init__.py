"""Stand-ins for the services behind the Modal and Daytona SDKs.

They replace the SDKs' classes that would reach a service. Exceptions and plain data are the real ones.
"""

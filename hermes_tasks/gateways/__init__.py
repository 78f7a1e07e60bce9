"""The gateways that come with the package: a plugin for Hermes Agent, and an MCP server.

A gateway is a program that takes tool calls from an agent and submits them with the client.
"""

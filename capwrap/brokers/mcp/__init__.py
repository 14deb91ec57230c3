"""The MCP grant proxy: it stands between one client and one server, and puts each use to the mediator."""

"""The built-in toolsets."""

TOOLSETS = {
    "terminal": ["terminal", "process"],
    "file": ["read_file", "write_file", "patch", "search_files"],
    "web": ["web_search", "web_extract"],
    "code_execution": ["execute_code"],
    "code_mode": ["run_code"],
}

"""The public, blocking session API. `SessionCore` does the work."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hermes_tasks.client import file_bytes, snapshots
from hermes_tasks.client.call import Call
from hermes_tasks.client.concurrency import SYNC, iterate_sync, run_sync
from hermes_tasks.client.exact_commands import Command, ExecResult, run_command
from hermes_tasks.client.file_objects import Readable, Writable
from hermes_tasks.client.session_core import Arguments, SessionCore
from hermes_tasks.client.transfers import Download, OnProgress, Path, Transfer, Upload
from hermes_tasks.model.events import Event
from hermes_tasks.model.result import Result
from hermes_tasks.model.snapshots import Changes, Snapshot
from hermes_tasks.toolsets.definitions import Format


class Session:
    """One conversation of an agent, with its own environment, workspace and set of tools.

    Get one from `Client.session` or `Session.delegate`. A session is identified by its profile and its id, so
    any process can resume it. After `close`, making a call with this object raises `HermesTasksError`.

    Attributes:
        id (str): The id with which the session was opened.
        profile (str): The name of the session's profile.
    """

    def __init__(self, core: SessionCore) -> None:
        self.id = core.id
        self.profile = core.profile
        self._core = core

    def __repr__(self) -> str:
        return f"Session({self.id!r}, profile={self.profile!r})"

    def submit(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> Call:
        """Submit a tool call, and return without waiting for it.

        A model's mistake, such as an unknown tool or invalid arguments, does not raise. It produces a failed
        result.

        Args:
            tool: The name of the tool.
            arguments: The tool's arguments, as a mapping or as JSON text.
            idempotency_key: A key that makes it safe to submit again. While the result is kept, the same key
                in the same session returns the same call.
            timeout: How many seconds the call may spend queued and running, after which it ends with the
                status `timeout`. Time spent waiting for approval does not count.

        Returns:
            The call, which can be waited for, followed or cancelled.

        Raises:
            IdempotencyError: The key was used with a different tool or different arguments.
            BrokerUnavailableError: Redis is full or cannot be reached.
        """
        return Call(self._core.submit(tool, arguments, idempotency_key, timeout))

    def call(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Submit a tool call, wait for it, and return its result. Ctrl-C cancels the call.

        Args:
            tool: The name of the tool.
            arguments: The tool's arguments, as a mapping or as JSON text.
            idempotency_key: A key that makes it safe to call again. See `submit`.
            timeout: How many seconds the call may spend queued and running. See `submit`.

        Returns:
            The result, whether the call succeeded or failed. Give `result.text` to the model.

        Raises:
            IdempotencyError: The key was used with a different tool or different arguments.
            BrokerUnavailableError: Redis is full or cannot be reached. If the call may still run, the message
                has its id.
        """
        return run_sync(self._core.call(SYNC, tool, arguments, idempotency_key, timeout))

    def delegate(
        self,
        id: str,
        *,
        toolsets: Iterable[str] | None = None,
        disabled_toolsets: Iterable[str] | None = None,
        additional_tools: Iterable[str] | None = None,
        plan_mode: bool = False,
    ) -> "Session":
        """Open or resume a child session, for a sub-agent.

        The child shares this session's environment and files. It has its own working directory, variables,
        background processes and events. Its scope is never wider than this session's.

        Args:
            id: The child's id, which has to be unique only among this session's children. Resume a child with
                `delegate`, and not with `Client.session`.
            toolsets: The toolsets that the child may use. By default, all of this session's. If this is
                given, the child's programs can also call only these tools.
            disabled_toolsets: Toolsets that the child may not use, even inside programs.
            additional_tools: Single tools to add to `toolsets`.
            plan_mode: Whether the child may run only read-only tools.

        Returns:
            The child session.

        Raises:
            ScopeError: A toolset or tool does not exist, or sessions are already nested 16 levels deep.
        """
        return Session(self._core.delegate(id, toolsets, disabled_toolsets, additional_tools, plan_mode))

    def definitions(self, format: Format = "openai") -> list[dict[str, Any]]:
        """Return the definitions of the session's tools, to send to a model.

        Args:
            format: The API to format them for: `openai` (Chat Completions), `openai-responses`, `anthropic`
                or `mcp`.

        Returns:
            One definition for each tool that the model can call directly.

        Raises:
            UnknownProfileError: No worker has published the session's profile yet.
            ValueError: The format is unknown.
        """
        return self._core.definitions(format)

    def info(self) -> dict[str, Any]:
        """Describe the session's environment, and start the environment if necessary.

        Returns:
            A dict with `backend`, `os`, `os_release`, `machine`, `python`, `cwd` and `workspace`.

        Raises:
            HermesTasksError: The environment could not be asked, for example because no worker is running.
        """
        return run_sync(self._core.info(SYNC))

    def events(self, after: str | None = None, *, timeout: float | None = None) -> Iterator[Event]:
        """Iterate over the events of the session's background processes, until the session is closed.

        Args:
            after: The `cursor` of the event to resume after. By default, start with the first event.
            timeout: How many seconds the whole iteration may wait. By default there is no limit.

        Returns:
            An iterator over `process_matched` and `process_exited` events.

        Raises:
            TimeoutError: The session was still open after `timeout`.
            ValueError: `after` is not a cursor.
            BrokerUnavailableError: Redis has been unreachable for 45 seconds.
        """
        return iterate_sync(self._core.events(SYNC, after, timeout))

    def exec(
        self,
        command: Command,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
    ) -> ExecResult:
        """Run a command for the gateway's own code, and return its exact output. Ctrl-C kills the command.

        It passes the gate as `terminal` does. It starts with the session's current directory and exported
        variables, and changes neither.

        Args:
            command: A list of a program and its arguments, or a string for bash to run.
            stdin: The command's input.
            env: Variables to add for this command.
            cwd: The directory for this command. A relative one starts at the session's.
            user: The name or number of the user to run as, optionally followed by `:` and a group. This needs
                an environment whose commands run as root.
            timeout: How many seconds the command may run. By default only the limit of 24 hours applies.

        Returns:
            The `exit_code`, and `stdout` and `stderr` as bytes that are whole and unmasked. A missing program
            has the exit code 127.

        Raises:
            TimeoutError: The time ran out, and the command and its descendants were killed.
            ExecError: The call was refused, or the command could not finish, as when its output is over
                256 MiB.
            ValueError: An argument is invalid, so nothing was sent.
        """
        return run_sync(run_command(self._core, SYNC, command, stdin, env, cwd, user, timeout))

    def upload(
        self, source: Path | Readable, destination: Path | None = None, *, progress: OnProgress | None = None
    ) -> Transfer:
        """Copy a file or a folder from this machine into the session's environment.

        Args:
            source: The file or folder on this machine. `folder/.` copies only the folder's content.
                It may also be a binary file object, which is read to its end and left open.
            destination: Where to put the copy. If this is a folder or ends in `/`, the copy goes inside it,
                and otherwise the copy takes this name. The default is the session's directory.
            progress: A function to call from time to time with the bytes done and the total.

        Returns:
            The copy's `path` and `size`, and in `skipped` what was left out of a folder.

        Raises:
            TransferError: The upload failed.
        """
        return run_sync(Upload(self._core, SYNC, source, destination, progress).run())

    def download(
        self,
        source: Path,
        destination: Path | Writable | None = None,
        *,
        progress: OnProgress | None = None,
        trust_links: bool = False,
    ) -> Transfer:
        """Copy a file or a folder from the session's environment to this machine.

        Args:
            source: The file or folder in the environment. `folder/.` copies only the folder's content.
            destination: Where to put the copy. If this is a folder or ends in `/`, the copy goes inside it,
                and otherwise the copy takes this name. The default is this process's current directory.
                It may also be a binary file object, which gets the file's content and is left open.
            progress: A function to call from time to time with the bytes done and the total.
            trust_links: Keep every symbolic link, even one that leads to this machine's own files.

        Returns:
            The copy's `path` and `size`, and in `skipped` what was left out of a folder.

        Raises:
            TransferError: The download failed.
        """
        return run_sync(
            Download(self._core, SYNC, source, destination, progress, trust_links=trust_links).run()
        )

    def read_bytes(self, path: Path) -> bytes:
        """Return the content of a file in the session's environment, whole and unmasked.

        Args:
            path: The file, which may have up to 256 MiB. A relative path starts at the session's directory.

        Raises:
            OSError: The file cannot be read. This is the subclass that `open` would raise, such as
                `FileNotFoundError`.
            TransferError: The call failed for another reason, such as a lost environment.
        """
        return run_sync(file_bytes.read_bytes(self._core, SYNC, path))

    def write_bytes(self, path: Path, data: bytes | bytearray | memoryview) -> int:
        """Replace the content of a file in the session's environment, or create the file and its folders.

        An existing file keeps its mode. A write that fails leaves the old content.

        Args:
            path: The file. A relative path starts at the session's directory. A symbolic link is followed.
            data: The new content.

        Returns:
            The number of bytes written.

        Raises:
            OSError: The file cannot be written. This is the subclass that `open` would raise, such as
                `IsADirectoryError`. Plan mode raises `PermissionError`.
            TransferError: The call failed for another reason, such as a lost environment.
        """
        return run_sync(file_bytes.write_bytes(self._core, SYNC, path, data))

    def snapshot(self, name: str | None = None) -> Snapshot:
        """Store the workspace, the home folder, the directory and the exported variables as they are now.

        Args:
            name: Up to 200 characters of text. A snapshot with a name lasts as long as the session. A name
                can be given again, and then stands for the newest snapshot that has it.

        Raises:
            SnapshotError: No snapshot was taken, for example because the store is down.
            ValueError: The name is empty, too long or not valid Unicode.
        """
        return run_sync(snapshots.take_snapshot(self._core, SYNC, name))

    def snapshots(self) -> list[Snapshot]:
        """Return the session's snapshots, oldest first. This starts no environment.

        Raises:
            SnapshotError: The store or a worker could not be asked.
        """
        return run_sync(snapshots.list_snapshots(self._core, SYNC))

    def changes(self, snapshot: Snapshot | str) -> Changes:
        """Compare the workspace with a snapshot.

        Args:
            snapshot: One of the session's snapshots, its id or its name.

        Returns:
            The relative paths that have been `added`, `modified` and `deleted` since. It is false if there
            are none.

        Raises:
            UnknownSnapshotError: The session has no such snapshot.
            SnapshotError: The comparison failed.
        """
        return run_sync(snapshots.list_changes(self._core, SYNC, snapshot))

    def restore(self, snapshot: Snapshot | str) -> Snapshot:
        """Put the workspace, the home folder, the directory and the exported variables back to a snapshot.

        This applies to the top-level session and all its children. Background processes keep running.

        Args:
            snapshot: One of the session's snapshots, its id or its name.

        Returns:
            A new snapshot of what was replaced. Restoring that one undoes this restore.

        Raises:
            UnknownSnapshotError: The session has no such snapshot.
            SnapshotError: The restore failed, or was refused because of plan mode or a `cwd`. Nothing has
                changed, unless the message says so.
        """
        return run_sync(snapshots.restore(self._core, SYNC, snapshot))

    def fork(self, name: str, snapshot: Snapshot | str | None = None) -> "Session":
        """Create a top-level session with a copy of this one's files, directory and exported variables.

        It has this session's profile, scope, image, `env`, labels, gateway tools and callbacks, and a
        workspace of its own.

        Args:
            name: The new session's id. No session with that id may be open or have files.
            snapshot: The snapshot to start from, its id or its name. The default is the present state.

        Returns:
            The new session, which is open.

        Raises:
            UnknownSnapshotError: The session has no such snapshot.
            SnapshotError: No fork was made, for example because the id is taken.
        """
        return Session(run_sync(snapshots.fork(self._core, SYNC, name, snapshot)))

    def close(self) -> None:
        """Close the session and its children, cancel their calls and kill their processes.

        A persistent workspace is kept for the next session with this id. Closing a closed session does
        nothing.
        """
        run_sync(self._core.close(SYNC))

    def delete(self) -> None:
        """Close the session, and remove its files and results everywhere. This also works after `close`.

        A worker that is not running removes its copy of the files when it is back. Deleting a child leaves
        the files, because they belong to its parent.
        """
        run_sync(self._core.delete(SYNC))

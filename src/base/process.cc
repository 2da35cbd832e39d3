#include "base/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weightpulse/error.h>

#include <csignal>
#include <system_error>

#include "base/clock.h"
#include "base/file.h"
#include "base/interrupt.h"
#include "base/text.h"

namespace weightpulse {
namespace {

/// A file in memory, so that captured secrets never reach a disk and no pipe can fill up.
class Capture final : public File {
 public:
  Capture() : File(::memfd_create("output", MFD_CLOEXEC), "a command's output") {}
  using File::descriptor;
};

pid_t spawn(const std::string& command, const std::map<std::string, std::string>& variables,
            int output, int status) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(split(*entry, '=')[0]))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) entries.push_back(concat(name, "=", value));
  std::vector<char*> block;
  block.reserve(entries.size() + 1);
  for (std::string& entry : entries) block.push_back(entry.data());
  block.push_back(nullptr);
  // The shell writes the exit status to fd 3, since `waitpid` gets none if SIGCHLD is ignored.
  std::array<std::string, 4> words = {"sh", "-c", R"((eval "shift; $1") 3>&-; echo $? >&3)",
                                      command};
  const std::array<char*, 6> arguments = {words[0].data(), words[1].data(), words[2].data(),
                                          words[0].data(), words[3].data(), nullptr};

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, status, 3);
  // The shell gets its own process group, so that its children can be killed with it.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t restored;
  sigemptyset(&restored);
  sigaddset(&restored, SIGPIPE);
  sigaddset(&restored, SIGCHLD);
  posix_spawnattr_setsigdefault(&attributes, &restored);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
  pid_t child = 0;
  const int error =
      ::posix_spawn(&child, "/bin/sh", &actions, &attributes, arguments.data(), block.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    throw IoError(concat("cannot start a shell: ", std::generic_category().message(error)));
  return child;
}

}  // namespace

std::string run_shell(const std::string& command, const std::string& label,
                      const std::map<std::string, std::string>& variables, bool capture,
                      Seconds timeout) {
  const auto deadline = deadline_after(timeout);
  const Capture output;
  const Capture written_status;
  const pid_t child = spawn(command, variables, capture ? output.descriptor() : STDERR_FILENO,
                            written_status.descriptor());
  int status = 0;
  try {
    while (::waitpid(child, &status, WNOHANG) == 0) {
      if (Clock::now() > deadline)
        throw IoError(concat(label, " ran for over ", timeout.count(), " s"));
      pause_for(Seconds(0.005));
    }
  } catch (...) {
    ::kill(-child, SIGKILL);
    ::waitpid(child, &status, 0);
    throw;
  }
  if (WIFSIGNALED(status)) throw IoError(concat(label, " was ended by signal ", WTERMSIG(status)));
  const std::optional<uint64_t> code = parse_number(trim(as_text(written_status.read_all())));
  if (!code) throw IoError(concat(label, " was ended by a signal"));
  if (*code != 0) throw IoError(concat(label, " exited with status ", *code));
  return std::string(as_text(output.read_all()));
}

}  // namespace weightpulse

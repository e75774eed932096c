// Has the board's ffmpeg, if it has one, turn compressed audio into WAV.
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "program/serve/client.h"
#include "text/calls/scan.h"

// We name the format, because ffmpeg would also take a playlist, and open the files in it.
const char *compressed_format(Bytes file) {
  static const struct {
    size_t at;
    const char *signature, *format;
  } known[] = {{0, "ID3", "mp3"},
               {0, "OggS", "ogg"},
               {0, "fLaC", "flac"},
               {4, "ftyp", "mov"},
               {0, "\x1a\x45\xdf\xa3", "matroska"}};
  if (file.size < 8) return NULL;
  for (size_t i = 0; i < COUNT(known); i++)
    if (has_text_at(file, known[i].at, bytes_of(known[i].signature))) return known[i].format;
  if (file.data[0] != 0xff || file.data[1] < 0xe0) return NULL;
  return file.data[1] & 6 ? "mp3" : "aac";
}

// An MP4 needs a file that can be sought in, and the board may have no disk to write to.
static int file_in_memory(Bytes content) {
  enum { CLOSE_ON_EXEC = 1 };
  int file = (int)syscall(SYS_memfd_create, "audio", CLOSE_ON_EXEC);
  for (ssize_t count; file >= 0 && content.size; content = text_from(content, (size_t)count)) {
    if ((count = write(file, content.data, content.size)) > 0) continue;
    close(file);
    return -1;
  }
  return file;
}

static int spawn(pid_t *process, const char *format, int input, int output, int errors) {
  const char *words[] = {"ffmpeg", "-nostdin", "-v",   "error",           "-xerror",
                         "-f",     format,     "-i",   "/proc/self/fd/0", "-vn",
                         "-ar",    "16000",    "-c:a", "pcm_s16le",       "-f",
                         "wav",    "pipe:1",   NULL};
  posix_spawn_file_actions_t actions;
  int error = posix_spawn_file_actions_init(&actions);
  if (error) return error;
  error = posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  if (!error) error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  if (!error) error = posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);
  if (!error) error = posix_spawnp(process, "ffmpeg", &actions, NULL, (char **)words, environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

void start_converter(Client *client, Bytes file, const char *format) {
  int input = file_in_memory(file), output[2], errors[2];
  pid_t process = 0;
  // What does not fit in the pipe for errors is dropped.
  int error = input < 0 || pipe2(errors, O_CLOEXEC | O_NONBLOCK) != 0 ? errno : 0;
  if (!error) {
    client->complaints = errors[0];
    client->heeds_complaints = !strcmp(format, "ogg") || !strcmp(format, "flac");
    error = pipe2(output, O_CLOEXEC) != 0 ? errno : 0;
    if (!error) {
      error = spawn(&process, format, input, output[1], errors[1]);
      close(output[1]);
      client->converted = output[0];
    }
    close(errors[1]);
  }
  if (input >= 0) close(input);
  if (error == ENOENT || error == EACCES)
    refuse(client, 400, "unsupported_audio",
           "The audio is %s, and this board reads only WAV. Send WAV, or install ffmpeg on it.",
           format);
  if (error) refuse(client, 503, NULL, "Cannot start ffmpeg: %s.", strerror(error));
  client->converter = process;
}

bool end_converter(Client *client) {
  int status = -1;
  if (client->converted) close(client->converted);
  while (client->converter && waitpid(client->converter, &status, 0) < 0 && errno == EINTR)
    continue;
  // ffmpeg skips a damaged stretch of some formats, and still exits with 0.
  char first;
  bool has_skipped = client->heeds_complaints && read(client->complaints, &first, 1) > 0;
  if (client->complaints) close(client->complaints);
  client->converter = client->converted = client->complaints = client->heeds_complaints = 0;
  return status == 0 && !has_skipped;
}

#include "program/sha256.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { BLOCK = 64, PIECE = 1024 * BLOCK };

static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static void add_block(uint32_t state[8], const uint8_t *block) {
  uint32_t words[64];
  memcpy(words, block, BLOCK);
  for (int i = 0; i < 16; i++) words[i] = __builtin_bswap32(words[i]);
  for (int i = 16; i < 64; i++) {
    uint32_t early = words[i - 15], late = words[i - 2];
    words[i] = words[i - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) + words[i - 7] +
               (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
  }
  uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
  for (int i = 0; i < 64; i++) {
    uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) +
                     round_constants[i] + words[i];
    uint32_t second =
        (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + first;
    d = c, c = b, b = a, a = first + second;
  }
  state[0] += a, state[1] += b, state[2] += c, state[3] += d;
  state[4] += e, state[5] += f, state[6] += g, state[7] += h;
}

static void add_ending(uint32_t state[8], Bytes rest, uint64_t total) {
  uint8_t ending[2 * BLOCK] = {0};
  uint64_t bits = __builtin_bswap64(8 * total);
  size_t size = (size_t)align_up(rest.size + 1 + sizeof bits, BLOCK);
  memcpy(ending, rest.data, rest.size);
  ending[rest.size] = 0x80;
  memcpy(ending + size - sizeof bits, &bits, sizeof bits);
  for (size_t at = 0; at < size; at += BLOCK) add_block(state, ending + at);
}

static int open_regular_file(Trap *trap, const char *path) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) fail(trap, SKD_UNREADABLE, "cannot open %.300s: %s", path, strerror(errno));
  struct stat status;
  if (fstat(file, &status) == 0 && S_ISREG(status.st_mode)) return file;
  close(file);
  fail(trap, SKD_UNREADABLE, "%.300s is not a regular file", path);
}

FileDigest digest_file(Trap *trap, const char *path) {
  uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                       0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  FileDigest digest = {0};
  uint8_t piece[PIECE];
  size_t held = 0;
  int file = open_regular_file(trap, path);
  ssize_t count;
  while ((count = read(file, piece + held, PIECE - held)) > 0) {
    digest.size += (size_t)count;
    size_t filled = held + (size_t)count, at = 0;
    for (; filled - at >= BLOCK; at += BLOCK) add_block(state, piece + at);
    held = filled - at;
    memmove(piece, piece + at, held);
  }
  int error = errno;
  close(file);
  if (count < 0) fail(trap, SKD_UNREADABLE, "cannot read %.300s: %s", path, strerror(error));
  add_ending(state, (Bytes){piece, held}, digest.size);
  for (size_t i = 0; i < 8; i++) snprintf(digest.sha256 + 8 * i, 9, "%08" PRIx32, state[i]);
  return digest;
}

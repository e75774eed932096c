// libskd: runs a skdeploy bundle inside your program.
#ifndef SKD_H
#define SKD_H

// What a function returns: SKD_OK, or one of these negative numbers.
typedef enum {
  SKD_OK = 0,
  SKD_INVALID = -1,        // an argument is wrong
  SKD_NO_MEMORY = -2,      // the memory of the board, or of its GPU, ran out
  SKD_UNREADABLE = -3,     // a file cannot be opened
  SKD_DAMAGED = -4,        // a file is not what `skdeploy build` wrote
  SKD_UNSUPPORTED = -5,    // the bundle is for another board, driver or version of libskd
  SKD_DEVICE_FAILED = -6,  // a kernel or the GPU failed; close the model and open it again
} skd_status;

#define SKD_MESSAGE_SIZE 512

#endif

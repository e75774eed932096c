// The commands of `skd`. Each returns the exit status.
//
// Calling any function of any module, and describing GPUs, is more than libskd offers. So those
// two commands use its inner layers.
#pragma once

#include "hal/hal.h"

int run_command(int count, char **arguments);       // run.c
int check_command(int count, char **arguments);     // check.c
int serve_command(int count, char **arguments);     // serve/command.c
int health_command(int count, char **arguments);    // serve/health.c
int relay_command(int count, char **arguments);     // serve/relay.c
int serve_connection(int count, char **arguments);  // connection.c
int run_once(int count, char **arguments);          // one_shot.c
int check_text(int count, char **arguments);        // check_text.c; the first is the command's name
int dump_devices(void);                             // devices.c

// main.c: prints the message on stderr, and returns 1.
int report(const char *message);

// faults.c: turns the signals that a module can cause into messages. `*device` may be NULL.
void report_faults(Device *const *device);

#include <warpdecode/warpdecode.h>

#include "command/command.h"

int main(int argc, char** argv) {
  return wd::run_program({"warpdecode", "Runs, inspects and times Mixture-of-Experts layers.", wd_version()}, argc,
                         argv);
}

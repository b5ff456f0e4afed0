# Builds the library, static and shared, and the program `run`. At run time they need model.weights and OpenCL.
CFLAGS ?= -O2 -Wall -Wextra
OBJECTS = axfuse.o choice.o device.o errors.o launches.o memory.o model.o replay.o scalars.o weights.o

all: libmodel.a libmodel.so run

libmodel.a: $(OBJECTS)
	$(AR) rcs $@ $(OBJECTS)

libmodel.so: $(OBJECTS)
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -o $@ $(OBJECTS) -ldl -pthread

run: run.o npy.o libmodel.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ run.o npy.o libmodel.a -ldl -pthread -lm

%.o: %.c axfuse.h npy.h opencl.h state.h tables.h
	$(CC) -std=c99 -fPIC $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

clean:
	rm -f $(OBJECTS) run.o npy.o libmodel.a libmodel.so run

.PHONY: all clean

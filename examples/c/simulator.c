/* The policy of examples/policy.mlg swings up a pendulum that is simulated here, in C, with no Python.

       mlgraph run examples/policy.mlg --steps 200 --state policy.safetensors
       mlgraph export examples/policy.mlg policy angle=f32[1] speed=f32[1] \
           --state policy.safetensors --name pendulum -o out
       cc -O2 -Iout examples/c/simulator.c out/pendulum.c -lm -pthread -o simulator
       ./simulator out/pendulum.bin

   This simulator takes finer steps than the one that the policy was trained in, and has some friction. */
#include <math.h>
#include <stdio.h>

#include "pendulum.h"

enum { DECISIONS = 120, DECISIONS_A_SECOND = 20, SUBSTEPS = 10 };
static const float GRAVITY = 10, FRICTION = 0.05f, TURN = 6.2831853f;

int main(int argc, char **argv) {
    pendulum_model *model = pendulum_create(argc > 1 ? argv[1] : "pendulum.bin", 1);
    if (!model) {
        fprintf(stderr, "%s\n", pendulum_error(NULL));
        return 1;
    }
    float angle = 3, speed = 0, torque, dt = 1.0f / (DECISIONS_A_SECOND * SUBSTEPS); /* 0 is upright */
    for (int decision = 0; decision <= DECISIONS; decision++) {
        if (decision % (2 * DECISIONS_A_SECOND) == 0)
            printf("%d s: %3.0f degrees from upright\n", decision / DECISIONS_A_SECOND,
                   fabsf(remainderf(angle, TURN)) * 360 / TURN);
        if (pendulum_policy(model, &angle, &speed, &torque)) {
            fprintf(stderr, "%s\n", pendulum_error(model));
            return 1;
        }
        for (int step = 0; step < SUBSTEPS; step++) {
            speed += dt * (GRAVITY * sinf(angle) + torque - FRICTION * speed);
            angle += dt * speed;
        }
    }
    pendulum_destroy(model);
    return 0;
}
